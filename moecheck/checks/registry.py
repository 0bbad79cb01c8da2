"""From a check's name to its module. Any name that is not listed is an lm-eval task."""

from importlib import import_module
from pathlib import Path
from typing import cast

from moecheck.checks.protocol import Check
from moecheck.store.folder import read_folder
from moecheck.store.snapshot import Measurement, Snapshot
from moecheck.store.validation import require

# In the order in which they run.
MODULES = {
    "audit": "moecheck.checks.audit",
    "scan": "moecheck.checks.scan",
    "trace": "moecheck.checks.trace",
    "replay": "moecheck.checks.replay",
    "golden": "moecheck.checks.golden",
    "speculation": "moecheck.checks.speculation",
    "serving": "moecheck.checks.serving",
    "task": "moecheck.checks.tasks",
}
NEED_NO_BASELINE = {"audit", "scan", "trace", "serving"}


def kind_of(name: str) -> str:
    return name if name in MODULES else "task"


def find_check(kind: str) -> Check:
    return cast(Check, import_module(MODULES[kind]))


def in_running_order(names: list[str]) -> list[str]:
    return sorted(dict.fromkeys(names), key=lambda name: list(MODULES).index(kind_of(name)))


def read_snapshot(folder: Path) -> Snapshot:
    """Open a snapshot, with each measurement validated by its own check."""
    return read_folder(folder, _validate)


def _validate(measurement: Measurement) -> None:
    header = measurement.header
    require(header.kind in MODULES, f"there is no check of kind '{header.kind}'")
    if header.complete and not header.interruption:
        find_check(header.kind).validate(measurement)
