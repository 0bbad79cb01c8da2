"""From a recipe's name, file or fields, and the command line's flags, to one Recipe."""

import os.path
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moecheck.config.files import SHIPPED
from moecheck.config.paths import path_from, with_paths_from
from moecheck.config.problems import Locate, refusal
from moecheck.config.prompts import read_passages, read_prompts
from moecheck.config.recipe import Recipe
from moecheck.config.schema import free_form_keys
from moecheck.config.target import DEFAULT_MODEL, SERVED_MODEL, Target
from moecheck.config.yaml_document import YamlDocument
from moecheck.errors import UsageError, unknown_name

BUILTIN_RECIPES = {path.stem: path for path in (SHIPPED / "recipes").glob("*.yaml")}


def load_recipe(source: str | None) -> Recipe:
    path = _find(source or "quick")
    document = YamlDocument(path, free_form_keys())
    if not isinstance(document.value, dict):
        raise UsageError(f"{path} should hold a recipe: keys such as 'target', 'checks' and 'tasks'.")
    name = re.sub(r"^\W|[^\w .+-]", "_", unicodedata.normalize("NFC", path.stem))  # macOS splits accents off
    sections = {key: value for key, value in document.value.items() if not _is_empty_section(key, value)}
    recipe = _build({"name": name, **sections}, path.parent, lambda at: f"{path}, line {document.line_of(at)}", path)
    if recipe.target.trust_remote_code:
        raise UsageError(f"{path} cannot allow a model's own code. Remove that key, and pass --trust-remote-code.")
    if recipe.confirm_run_unsafe_code:
        raise UsageError(
            f"{path} cannot allow a task's unsafe code. Remove that key, and pass --confirm-run-unsafe-code."
        )
    return recipe


def parse_recipe(fields: Mapping[str, Any]) -> Recipe:
    """From what a recipe's file would hold. Paths start from the working folder."""
    return _build(fields, Path(), lambda _: "The recipe", "The recipe")


def with_target(recipe: Recipe, flags: Mapping[str, Any]) -> Recipe:
    given = {name: value for name, value in flags.items() if value not in (None, False)}
    fields = recipe.target.model_dump(exclude_unset=True) | given
    if fields.get("url"):
        fields.setdefault("model", SERVED_MODEL)
    defaults = {} if "model" in fields else _default_model(fields)
    try:
        return recipe.model_copy(update={"target": Target.model_validate(defaults | fields)})
    except ValidationError as error:
        raise refusal(error, lambda _: "The target", ("target",)) from error


def _default_model(fields: Mapping[str, Any]) -> dict[str, str]:
    """In fp32, as the shipped baselines are, unless that would keep the server from starting."""
    engine, is_quantized = fields.get("engine"), fields.get("quant", "none") != "none"
    if engine == "sglang" or (engine == "vllm" and is_quantized):
        return {"model": DEFAULT_MODEL}
    return {"model": DEFAULT_MODEL, "dtype": "float32"}


def with_settings(recipe: Recipe, check: str, flags: Mapping[str, Any]) -> Recipe:
    settings = getattr(recipe, check)
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return recipe.model_copy(update={check: settings.model_validate(settings.model_dump() | given)})
    except ValidationError as error:
        raise refusal(error, lambda _: f"The {check}", (check,)) from error


def with_checks(recipe: Recipe, only: str | None) -> Recipe:
    if only is None:
        return recipe
    names = [_as_listed(name.strip(), [*recipe.checks, *recipe.tasks]) for name in only.split(",") if name.strip()]
    if not names:
        raise UsageError("--only names no check. Write it like --only audit,replay.")
    return recipe.with_only(names)


def with_task_flags(recipe: Recipe, task_names: Sequence[str], limit: int | None, data: Sequence[str]) -> Recipe:
    paths = dict(_split_data_flag(flag, task_names) for flag in data)
    if len(paths) < len(data):
        raise UsageError("--data names one task twice. Give each task one file or folder.")
    tasks = {}
    for name in task_names:
        flags = {"limit": limit, "data": paths.get(name)}
        tasks[name] = recipe.task(name).model_copy(update={key: value for key, value in flags.items() if value})
    return recipe.model_copy(update={"tasks": tasks})


def is_recipe(source: str) -> bool:
    return source in BUILTIN_RECIPES or os.path.exists(source)  # noqa: PTH110 (Path's raises on long names)


def _find(source: str) -> Path:
    if os.path.exists(source) and not Path(source).is_dir():  # noqa: PTH110 (Path's raises on long names)
        return Path(source)
    if source in BUILTIN_RECIPES:
        return BUILTIN_RECIPES[source]
    if Path(source).suffix:
        raise UsageError(f"The recipe {source} does not exist. Check the path, or write one with `moecheck init`.")
    raise UsageError(f"{unknown_name('recipe', source, BUILTIN_RECIPES)} Or give the path of a YAML file.")


def _is_empty_section(key: str, value: Any) -> bool:
    """As `golden:` is when all below it is commented out."""
    return value is None and key in Recipe.model_fields and key != "checks"


def _build(fields: Mapping[str, Any], folder: Path, locate: Locate, origin: Path | str) -> Recipe:
    try:
        recipe = Recipe.model_validate(with_paths_from(folder, fields))
    except ValidationError as error:
        raise refusal(error, locate) from error
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from error
    if (replay := recipe.replay).text_file:
        texts = [*replay.texts, *read_passages(path_from(folder, replay.text_file))]
        recipe = recipe.model_copy(update={"replay": replay.model_copy(update={"texts": texts, "text_file": None})})
    golden = recipe.golden
    if not golden.prompt_file:
        return recipe
    prompts = [*golden.prompts, *read_prompts(path_from(folder, golden.prompt_file))]
    return recipe.model_copy(update={"golden": golden.model_copy(update={"prompts": prompts, "prompt_file": None})})


def _as_listed(name: str, listed: Sequence[str]) -> str:
    """A recipe's task file goes by its whole path, which a flag need not repeat."""
    if name in listed:
        return name
    matches = sorted({other for other in listed if other.endswith(os.sep + os.path.normpath(name))})
    if len(matches) > 1:
        raise UsageError(f"{name} may mean {' or '.join(matches)}. Give enough of its path to tell.")
    return matches[0] if matches else name


def _split_data_flag(flag: str, task_names: Sequence[str]) -> tuple[str, str]:
    name, _, path = flag.partition("=")
    if not path:
        raise UsageError(f"--data takes TASK=PATH, such as gsm8k=data/gsm8k, not '{flag}'.")
    if _as_listed(name, task_names) not in task_names:
        raise UsageError(f"--data names '{name}', which is not among the tasks: {', '.join(task_names) or 'none'}.")
    return _as_listed(name, task_names), str(path_from(Path(), path)) if path.startswith("~") else path
