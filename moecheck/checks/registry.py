"""From a check's name to its module. Any name that is not listed is an lm-eval task."""

from importlib import import_module
from typing import cast

from moecheck.checks.protocol import Check

# In the order in which they run.
MODULES = {
    "audit": "moecheck.checks.audit",
    "replay": "moecheck.checks.replay",
    "golden": "moecheck.checks.golden",
    "speculation": "moecheck.checks.speculation",
    "task": "moecheck.checks.tasks",
}


def kind_of(name: str) -> str:
    return name if name in MODULES else "task"


def find_check(kind: str) -> Check:
    return cast(Check, import_module(MODULES[kind]))


def in_running_order(names: list[str]) -> list[str]:
    return sorted(dict.fromkeys(names), key=lambda name: list(MODULES).index(kind_of(name)))
