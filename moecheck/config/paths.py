"""A recipe's paths start from the recipe, so that it works from any folder."""

import os.path
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moecheck.config.recipe import BUILTIN_DATA
from moecheck.config.serving import ANY_TEMPLATE
from moecheck.errors import UsageError

TARGET_PATHS = ("model", "backend", "speculative", "server_log", "tokenizer", "files", "original")
SERVING_PATHS = ("requests", "chat_template")
DRAFTER_NAMES = ("lookup", "mtp")
TASK_FILE_ENDINGS = (".yaml", ".yml")


def with_paths_from(folder: Path, fields: Mapping[str, Any]) -> dict[str, Any]:
    """On a recipe's fields before they are validated. What has the wrong type is left for that to report."""
    moved = {key: _in_target(folder, key, v) if key in ("target", "matrix", "scan") else v for key, v in fields.items()}
    if isinstance(serving := fields.get("serving"), Mapping):
        moved["serving"] = {key: _in_serving(folder, key, value) for key, value in serving.items()}
    if isinstance(checks := fields.get("checks"), list):
        moved["checks"] = [_task_name(folder, name) for name in checks]
    if isinstance(tasks := fields.get("tasks"), Mapping):
        moved["tasks"] = {_task_name(folder, name): _in_task(folder, task) for name, task in tasks.items()}
        if len(moved["tasks"]) < len(tasks):
            raise UsageError("two names under `tasks` are paths of one file. Keep one, or copy the file.")
    return moved


def path_from(folder: Path, path: str | Path) -> Path:
    return folder / os.path.expanduser(path)  # noqa: PTH111 (Path's own raises on "~nobody")


def split_path(key: str, value: str) -> tuple[str, str]:
    """The part of a target's value that may be a path, and what follows it."""
    if key == "backend":
        file, colon, function = value.rpartition(":")
        return (file, colon + function) if file.endswith(".py") else ("", value)
    return (value, "") if key in TARGET_PATHS and value not in DRAFTER_NAMES else ("", value)


def _in_target(folder: Path, key: str, value: Any) -> Any:
    if isinstance(value, Mapping) and key == "cells":  # a cell's name is no key, even if it is `env`
        return {name: _in_target(folder, "target", cell) for name, cell in value.items()}
    if isinstance(value, Mapping) and key not in ("env", "options"):
        return {name: _in_target(folder, name, inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_in_target(folder, key, item) for item in value]
    if isinstance(value, str | Path):
        path, rest = split_path(key, str(value))
        return _if_there(folder, path) + rest
    return value


def _in_task(folder: Path, task: Any) -> Any:
    data = task.get("data") if isinstance(task, Mapping) else None
    if isinstance(data, str | Path) and data not in ("", BUILTIN_DATA):
        return {**task, "data": str(path_from(folder, data))}
    return task


def _in_serving(folder: Path, key: str, value: Any) -> Any:
    is_path = key in SERVING_PATHS and isinstance(value, str | Path) and value != ANY_TEMPLATE
    return str(path_from(folder, value)) if is_path else value


def _task_name(folder: Path, name: Any) -> Any:
    return _if_there(folder, name) if isinstance(name, str) and name.endswith(TASK_FILE_ENDINGS) else name


def _if_there(folder: Path, name: str) -> str:
    """Or else it is a hub id, or a path from the working folder."""
    path = path_from(folder, name)
    return str(path.absolute()) if name and os.path.exists(path) else name  # noqa: PTH110 (Path's raises on long names)
