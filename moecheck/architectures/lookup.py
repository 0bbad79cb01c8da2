"""From a config to its spec: the recipe's, an installed package's, or one of models/."""

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import ValidationError

from moecheck.architectures import models
from moecheck.architectures.spec import ModelConfig, MoeSpec
from moecheck.errors import Unsupported, UsageError, describe, unknown_name
from moecheck.formats.config import Config

MakeSpec = Callable[[ModelConfig], MoeSpec]
ENTRY_POINTS = "moecheck.architectures"
MIN_NAME_LIKENESS = 0.7
MOST_COPIED = ("mixtral", "qwen3_moe", "deepseek_v3")


@cache
def built_in() -> dict[str, MakeSpec]:
    modules = [import_module(f"{models.__name__}.{found.name}") for found in pkgutil.iter_modules(models.__path__)]
    return {model_type: make for module in modules for model_type, make in module.SPECS.items()}


def known_specs() -> dict[str, MakeSpec]:
    """A package's own comes before ours."""
    return built_in() | {entry.name: partial(_from_package, entry) for entry in entry_points(group=ENTRY_POINTS)}


def model_type_of(config: Config) -> str | None:
    """The text model's. `config` has a text_config's keys at its top too."""
    if stated := (config.get("text_config") or {}).get("model_type") or config.get("model_type"):
        return str(stated)
    if "moe" in config:  # Mistral's params.json
        return "mistral4" if config.get("num_shared_experts") else "mixtral"
    return None


def find_spec(
    config: Config, defaults: Callable[[], Config | None] = dict, own: Mapping[str, Any] | None = None
) -> MoeSpec:
    """`own` is the recipe's target.architecture: the model_type that it is `like`, and the fields that differ."""
    changes, specs, settings = dict(own or {}), known_specs(), ModelConfig(config, defaults)
    stated = model_type_of(config)
    like = changes.pop("like", None)
    if like is not None and str(like) not in specs:
        raise unknown_name("model_type in target.architecture.like", str(like), specs)
    make = specs.get(str(like or stated)) or specs.get(f"{stated}_text")
    if make is None and not changes:
        raise Unsupported(_unknown(config, stated))
    spec = _made(make or (lambda _: MoeSpec(top_k=changes.get("top_k") or settings.top_k)), settings)
    return _changed(spec if like is None else spec.but(settings={}), changes)


def nearest(config: Config, model_type: str) -> str:
    """The one with the most similar name, or else the one that reads the most of this config."""

    def likeness(name: str) -> tuple[bool, float, int, bool]:
        settings, fits = ModelConfig(config), False
        with suppress(Unsupported):
            fits = _made(built_in()[name], settings).unknown_router is None
        ratio = SequenceMatcher(None, model_type, name).ratio()
        return fits, ratio * (ratio >= MIN_NAME_LIKENESS), len(settings.read), name in MOST_COPIED

    return max(built_in(), key=likeness)


def _made(make: MakeSpec, config: ModelConfig) -> MoeSpec:
    try:
        return make(config)
    except ValidationError as error:
        raise Unsupported(f"config.json states what the oracle cannot follow ({_problem(error)})") from error
    except (AttributeError, TypeError) as error:
        raise Unsupported(f"config.json has a setting of the wrong type ({describe(error)})") from error


def _unknown(config: Config, model_type: str | None) -> str:
    what = f"moecheck has no spec for model_type '{model_type}'" if model_type else "config.json has no model_type"
    like = nearest(config, model_type or "")
    return f"{what}. To try the nearest, put `architecture: {{like: {like}}}` under `target:` in a recipe"


def _changed(spec: MoeSpec, changes: dict[str, Any]) -> MoeSpec:
    for key in changes.keys() - MoeSpec.model_fields.keys():
        raise unknown_name("key of target.architecture", str(key), ["like", *MoeSpec.model_fields])
    if isinstance(names := changes.get("names"), Mapping):
        listed = {part: [value] if isinstance(value, str) else value for part, value in names.items()}
        changes["names"] = dict(spec.names) | listed
    try:
        return spec.but(**changes)
    except ValidationError as error:
        raise UsageError(f"target.architecture is wrong ({_problem(error)}). Correct the recipe.") from error


def _from_package(entry: EntryPoint, config: ModelConfig) -> MoeSpec:
    try:
        spec = entry.load()(config)
    except (Unsupported, ValidationError):
        raise
    except Exception as error:  # a user's code can raise anything
        raise UsageError(f"The spec {entry.value} raised {describe(error)}. Mend or uninstall it.") from error
    if not isinstance(spec, MoeSpec):
        raise UsageError(f"The spec {entry.value} returned a {type(spec).__name__}. It must return a MoeSpec.")
    return spec


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    if not first["loc"]:
        return first["msg"].removeprefix("Value error, ")
    place = ".".join(step for step in map(str, first["loc"]) if step.isidentifier())
    return f"{place} is {str(first['input'])[:40]}: {first['msg'].lower()}"
