"""Matching a module with a quantization_config's entries, which may name it as another loader's model does."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# What a text model's path starts with, by the class that held it. A vision tower or an MTP head keeps its own step.
WRAPPER = "(?:model|language_model|backbone)"
WRAPPERS = re.compile(rf"^(?:\*\.?)?(?:{WRAPPER}\.)+(?=\w)")
WRAPPERS_IN_REGEX = re.compile(rf"^\^?(?:\.\*)?(?:{WRAPPER}\\?\.)*(?=layers)")
BLOCK_OF_EXPERTS = re.compile(r"\.(?:block_sparse_moe|ffn|feed_forward)(?=\.(?:shared_)?experts)")
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
ROUTED_EXPERTS = re.compile(r"\.experts(\.|$)")


def inner_path(module: str) -> str:
    """`model.language_model.layers.3.mlp` and `backbone.layers.3.mlp` are both `layers.3.mlp`."""
    return WRAPPERS.sub("", module)


def usual_path(module: str) -> str:
    """The inner path, with transformers' names for experts."""
    path = BLOCK_OF_EXPERTS.sub(".mlp", inner_path(module))
    parent, _, last = path.rpartition(".")
    if "experts" in parent and last in PROJECTIONS:
        return f"{parent}.{PROJECTIONS[last]}"
    return path


class Listed:
    """Names, perhaps with wildcards, of whole steps of a module's path."""

    def __init__(self, names: Iterable[str] | None) -> None:
        names = list(names or ())
        self._anywhere = [f".{name}." for name in names]
        # Without its wrappers a name must fit from the start, or a text layer's would fit `mtp.layers.0` too.
        self._from_start = {f"^{spell(name)}." for name in names for spell in (inner_path, usual_path)}

    def __contains__(self, module: str) -> bool:
        return _has_any(f".{module}.", self._anywhere) or _has_any(f"^{inner_path(module)}.", self._from_start)


class Regex:
    """One that a module's name starts with."""

    def __init__(self, pattern: str) -> None:
        self._as_stated = re.compile(pattern)
        inner, count = WRAPPERS_IN_REGEX.subn("", pattern)
        self._inner = re.compile(inner) if count else None

    def __contains__(self, module: str) -> bool:
        if self._as_stated.match(module):
            return True
        return bool(self._inner and self._inner.match(inner_path(module)))


def _has_any(path: str, pieces: Iterable[str]) -> bool:
    return any(fnmatchcase(path, f"*{piece}*") if "*" in piece else piece in path for piece in pieces)
