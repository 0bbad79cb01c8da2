"""What must stay the same for a run or a night to be resumed: results of two things must not pass for one.

This much is known before anything runs. store/loaded_code.py adds what a kernel then loads.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from moecheck.config.paths import split_path
from moecheck.config.target import LOCAL_ENGINE, Target
from moecheck.engines.import_scope import local_file
from moecheck.store.environment import describe_environment
from moecheck.store.loaded_code import file_checksum
from moecheck.store.snapshot import digest

# The others only pace the requests, and may need a change before a run can go on.
SERVER_SETTINGS = {"command", "args", "env", "options", "tokenizer"}
SERVER_VARIABLES = ("VLLM_", "SGLANG_", "SGL_", "TRTLLM_", "TLLM_", "LLAMA_ARG_", "GGML_")
SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
# A kernel may compile these at its first call.
SOURCES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip")


def fingerprint(targets: Sequence[Target]) -> dict[str, str]:
    """Hashes alone, since a server's settings may be secret. The keys say in words what each is of."""
    environment, portable = describe_environment(), [target.portable() for target in targets]
    parts: dict[str, Any] = {
        **{f"--{key.replace('_', '-')}": [fields[key] for fields in portable] for key in portable[0]},
        **{f"the version of {name}": version for name, version in environment["libraries"].items()},
        "the git commit": environment["git_commit"],
        "the weights": checksums(file for target in targets for file in _model_files(target)),
        "the kernel's checksum": checksums(file for target in targets for file in _kernel_files(target)),
        "the server's settings": [_server_settings(target) for target in targets],
    }
    if any(map(has_user_kernel, targets)):
        parts |= {name: os.environ.get(name) for name in SEARCH_PATHS}
    return {name: digest(value) for name, value in parts.items()}


def has_user_kernel(target: Target) -> bool:
    return ":" in (target.backend or "")


def checksums(files: Iterable[Path]) -> list[tuple[str, str]]:
    return [(file.name, file_checksum(file)) for file in sorted(set(files)) if os.path.isfile(file)]  # noqa: PTH113 (Path's raises on long names)


def _model_files(target: Target) -> Iterator[Path]:
    """A model on the hub is known by its revision instead."""
    drafter = split_path("speculative", target.speculative or "")[0]
    for name in filter(None, (target.model, drafter, target.server.tokenizer)):
        if os.path.isdir(name):  # noqa: PTH112
            yield from Path(name).glob("[!.]*")
        else:
            yield Path(name)
            if "-of-" in Path(name).name:  # the first shard of several
                yield from Path(name).parent.glob(f"*-of-*{Path(name).suffix}")


def _kernel_files(target: Target) -> Iterator[Path]:
    if not has_user_kernel(target):
        return
    place = str(target.backend).rpartition(":")[0]
    if file := Path(place) if place.endswith(".py") else local_file(place):
        folder = file.parent
        yield file
        yield from (path for path in (*folder.glob("*"), *folder.glob("csrc/**/*")) if path.suffix in SOURCES)


def _server_settings(target: Target) -> list[Any]:
    if target.engine == LOCAL_ENGINE:
        return []
    inherited = {name: value for name, value in os.environ.items() if name.startswith(SERVER_VARIABLES)}
    return [target.server.model_dump(include=SERVER_SETTINGS), {} if target.url else inherited]
