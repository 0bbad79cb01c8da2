"""From a recipe's name or file, and the command line's flags, to one Recipe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from moecheck.config.files import PACKAGE, read_text
from moecheck.config.recipe import BUILTIN_DATA, Recipe
from moecheck.config.target import DEFAULT_MODEL, SERVED_MODEL, Target
from moecheck.errors import UsageError, unknown_name

BUILTIN_RECIPES = {path.stem: path for path in (PACKAGE / "recipes").glob("*.yaml")}


def load_recipe(source: str | None) -> Recipe:
    path = _find(source or "quick")
    try:
        fields = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(fields, dict):
        raise UsageError(f"{path} should hold a recipe: keys such as 'target', 'checks' and 'tasks'.")
    try:
        recipe = Recipe.model_validate({"name": path.stem, **fields})
    except ValidationError as error:
        problems = "; ".join(_explain(problem) for problem in error.errors())
        raise UsageError(f"{path}: {problems}") from error
    return _with_data_beside(recipe, path.parent)


def with_target(recipe: Recipe, flags: Mapping[str, Any]) -> Recipe:
    given = {name: value for name, value in flags.items() if value not in (None, False)}
    fields = recipe.target.model_dump(exclude_unset=True) | given
    if fields.get("url"):
        fields.setdefault("model", SERVED_MODEL)
    # The shipped baselines are in fp32, and the bare command must find them on a GPU too.
    defaults = {} if "model" in fields else {"model": DEFAULT_MODEL, "dtype": "float32"}
    return recipe.model_copy(update={"target": Target.model_validate(defaults | fields)})


def with_checks(recipe: Recipe, only: str | None) -> Recipe:
    if only is None:
        return recipe
    names = [name.strip() for name in only.split(",") if name.strip()]
    if not names:
        raise UsageError("--only names no check. Write it like --only audit,replay.")
    return recipe.model_copy(update={"checks": names})


def with_task_flags(recipe: Recipe, task_names: Sequence[str], limit: int | None, data: Sequence[str]) -> Recipe:
    paths = dict(_split_data_flag(flag, task_names) for flag in data)
    tasks = {}
    for name in task_names:
        flags = {"limit": limit, "data": paths.get(name)}
        tasks[name] = recipe.task(name).model_copy(update={key: value for key, value in flags.items() if value})
    return recipe.model_copy(update={"tasks": tasks})


def _find(source: str) -> Path:
    if Path(source).is_file():
        return Path(source)
    if source in BUILTIN_RECIPES:
        return BUILTIN_RECIPES[source]
    raise UsageError(f"{unknown_name('recipe', source, BUILTIN_RECIPES)} Or give the path of a YAML file.")


def _explain(problem: Any) -> str:
    place = ".".join(str(part) for part in problem["loc"])
    if problem["type"] != "extra_forbidden":
        return f"{place}: {problem['msg']}"
    schema = Recipe.model_json_schema()
    for part in problem["loc"][:-1]:
        schema = _nested_schema(schema, part)
    return f"{place}: {unknown_name('key', str(problem['loc'][-1]), schema['properties'])}"


def _nested_schema(schema: dict[str, Any], part: str | int) -> dict[str, Any]:
    nested = schema.get("properties", {}).get(part) or schema.get("items") or schema["additionalProperties"]
    reference = nested.get("anyOf", [nested])[0].get("$ref")
    return Recipe.model_json_schema()["$defs"][reference.rpartition("/")[2]] if reference else nested


def _with_data_beside(recipe: Recipe, folder: Path) -> Recipe:
    """A recipe's data paths start from the recipe, so that it works from any folder."""
    tasks = {
        name: task
        if task.data in (None, BUILTIN_DATA)
        else task.model_copy(update={"data": str(folder / str(task.data))})
        for name, task in recipe.tasks.items()
    }
    return recipe.model_copy(update={"tasks": tasks})


def _split_data_flag(flag: str, task_names: Sequence[str]) -> tuple[str, str]:
    name, _, path = flag.partition("=")
    if not path:
        raise UsageError(f"--data takes TASK=PATH, such as gsm8k=data/gsm8k, not '{flag}'.")
    if name not in task_names:
        raise UsageError(f"--data names '{name}', which is not among the tasks: {', '.join(task_names) or 'none'}.")
    return name, path
