"""Refusing a wrong task name at once. lm-eval takes seconds to import, and more to parse its task files."""

import os
import re
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from moecheck.checks.registry import MODULES, kind_of
from moecheck.config.paths import TASK_FILE_ENDINGS
from moecheck.errors import UsageError, unknown_name

KNOWN_BY_PATH = ("gsm8k", "rouge")
_DEFINED = re.compile(r"""^["']?(?:task|group|tag)["']?: *["']?([\w.+-]+)""", re.MULTILINE)


def require_known(checks: Iterable[str]) -> None:
    """A name that no task file mentions is wrong. On any other, lm-eval's index has the last word."""
    for name in checks:
        if kind_of(name) != "task" or name in KNOWN_BY_PATH or name.endswith(TASK_FILE_ENDINGS):
            continue
        if any(path.endswith(f"{name}.yaml") for path in _task_files()):  # most are, and nothing need be read
            continue
        if not re.search(rf"{re.escape(name)}(?![\w.+-])", _definitions()):
            raise unknown_task(name, _DEFINED.findall(_definitions()))


def unknown_task(name: str, tasks: Iterable[str]) -> UsageError:
    return unknown_name("check or lm-eval task", name, {*MODULES, *KNOWN_BY_PATH, *tasks} - {"task"})


@cache
def _task_files() -> list[str]:
    """With the templates that they include, which have no ending."""
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    return [
        f"{folder}/{name}"
        for folder, _, names in os.walk(Path(spec.origin).with_name("tasks"))
        for name in names
        if not name.endswith((".py", ".pyc", ".md"))
    ]


@cache
def _definitions() -> str:
    return b"\n".join(Path(path).read_bytes() for path in _task_files()).decode(errors="replace")
