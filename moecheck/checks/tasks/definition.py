"""From a task's name to lm-eval's Task objects, with the recipe's shots and data."""

import logging
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import datasets
import lm_eval.utils
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from moecheck.checks.tasks.data import read_splits
from moecheck.checks.tasks.names import unknown_task
from moecheck.checks.tasks.packages import refuse_if_missing
from moecheck.checks.tasks.unsafe import is_marked, is_unsafe, unsafe_code_refusal
from moecheck.config.recipe import TaskSettings
from moecheck.errors import UsageError, describe

# Known by path, which spares indexing lm-eval's thousands of task files.
DEFINITIONS = {
    "gsm8k": Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml",
    "rouge": Path(__file__).parent / "definitions/rouge.yaml",
}
MAX_TEMPLATES = 256
SHOT_SEED = 1234  # lm-eval's default, so that sampled shots are the ones that it samples


def load_tasks(name: str, settings: TaskSettings, allow_unsafe_code: bool = False) -> list[Any]:
    """One Task, or several for a group or tag."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    _compile_templates_once()
    try:
        path = _definition(name)
        if not allow_unsafe_code and _is_marked_unsafe(name, path):
            raise unsafe_code_refusal(name)
        tasks = [_build(name, path, settings)] if path else _build_group(name, settings)
    except UsageError:
        raise
    except Exception as error:  # task files run code of their own, and fetch data
        refuse_if_missing(name, error)
        remedy = f"With no hub, give local files, as in `moecheck run --data {name}=PATH`"
        if settings.data:
            remedy = f"Check the fields in {settings.data}"
        raise UsageError(f"Cannot load task {name} ({describe(error)}). {remedy}.") from error
    # A task that is a Python class may say so only there.
    if not allow_unsafe_code and any(getattr(task, "UNSAFE_CODE", False) for task in tasks):
        raise unsafe_code_refusal(name)
    for task in tasks:
        task.set_fewshot_seed(SHOT_SEED)
    return tasks


@cache
def _compile_templates_once() -> None:
    """lm-eval compiles a template anew for each shot of each item, which takes longer than a GPU needs to answer."""
    vars(lm_eval.utils.env).update(from_string=lru_cache(MAX_TEMPLATES)(lm_eval.utils.env.from_string))


@cache
def _manager() -> Any:
    return TaskManager()


def _definition(name: str) -> Path | None:
    if name in DEFINITIONS:
        return DEFINITIONS[name]
    if name.endswith((".yaml", ".yml")):
        return Path(name)
    entry = _manager().task_index.get(name)
    if entry is None:
        raise unknown_task(name, _manager().all_tasks)
    return entry.yaml_path if entry.kind.name == "TASK" else None


def _is_marked_unsafe(name: str, path: Path | None) -> bool:
    if path:
        return is_marked(load_yaml(path, resolve_func=False))
    return is_unsafe(name, _manager().task_index)


def _overrides(settings: TaskSettings) -> dict[str, Any]:
    given = {"num_fewshot": settings.shots, "repeats": settings.repeats}
    return {key: value for key, value in given.items() if value is not None}


def _build(name: str, path: Path, settings: TaskSettings) -> Any:
    config = load_yaml(path) | _overrides(settings)
    if settings.fixed_shots:
        config["fewshot_config"] = (config.get("fewshot_config") or {}) | {"sampler": "first_n"}
    if settings.data:
        config |= _local_data(name, settings.data, config)
    return ConfigurableTask(config={key: value for key, value in config.items() if key not in ("tag", "group")})


def _local_data(name: str, data: str, config: dict[str, Any]) -> dict[str, Any]:
    shots = config.get("fewshot_config") or {}
    test_split = config.get("test_split") or config["validation_split"]
    needs_shots = config.get("num_fewshot") and not shots.get("samples")
    named_split = shots.get("split") or config.get("fewshot_split") or config.get("training_split")
    shot_split = (named_split or test_split) if needs_shots else None
    splits = read_splits(name, data, test_split, shot_split, config)
    dataset = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in splits.items()})
    return {
        "custom_dataset": lambda **_: dataset,
        "test_split": test_split,
        "training_split": None,
        "validation_split": None,
        "fewshot_split": shot_split,
        "fewshot_config": shots | {"split": shot_split},
    }


def _build_group(name: str, settings: TaskSettings) -> list[Any]:
    if settings.data or settings.fixed_shots:
        raise UsageError(
            f"{name} is a group of tasks, which takes neither data nor fixed_shots. Name one of its tasks."
        )
    tasks = list(_manager().load(name)["tasks"].values())
    for task in tasks:
        for key, value in _overrides(settings).items():
            task.set_config(key, value)
    return tasks
