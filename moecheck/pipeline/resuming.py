"""Saving a run while it goes, and going on from one that broke off."""

import hashlib
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from moecheck.config.recipe import Recipe
from moecheck.errors import UsageError
from moecheck.store import folder
from moecheck.store.places import RUNS
from moecheck.store.snapshot import Manifest, Measurement, Snapshot

MIN_SECONDS_BETWEEN_SAVES = 4
MAX_TIME_FOR_SAVES = 0.05


class Checkpoints:
    """Only tasks are worth saving: the other checks are quick, and a resumed run repeats them."""

    def __init__(self, run: Snapshot, save: Callable[[], None]) -> None:
        self._run, self._save = run, save
        self._saved_items = self._items()
        self._due = time.monotonic() + MIN_SECONDS_BETWEEN_SAVES

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        if self._items() > self._saved_items:
            started = time.monotonic()
            self._save()
            pause = max(MIN_SECONDS_BETWEEN_SAVES, (time.monotonic() - started) / MAX_TIME_FOR_SAVES)
            self._saved_items, self._due = self._items(), started + pause

    def _items(self) -> int:
        return sum(len(m.records) for m in self._run.measurements.values() if m.header.kind == "task")


def latest_unfinished(recipe: Recipe) -> Path:
    for place in sorted(RUNS.glob("*"), reverse=True):
        manifest = folder.read_manifest(place) if folder.is_snapshot(place) else Manifest()
        is_unfinished = not all(header.complete for header in manifest.checks.values())
        if is_unfinished and (manifest.recipe, manifest.requested) == (recipe.name, recipe.target.portable()):
            return place
    raise UsageError(f"There is no unfinished run of this recipe and target under {RUNS}. Name its folder with --out.")


def read_earlier(out: Path) -> Snapshot | None:
    """None if there is no finished item to go on from."""
    if not folder.is_snapshot(out):
        return None
    earlier = folder.read_snapshot(out)
    return earlier if _tasks(earlier) else None


def with_kept_items(run: Snapshot, earlier: Snapshot | None) -> Snapshot:
    """The run as it is stored: with the earlier one's tasks that it left out, or did not come to."""
    if not earlier:
        return run
    if not run.measurements:
        return earlier
    others = {name: task for name, task in _tasks(earlier).items() if name not in run.measurements}
    return replace(run, measurements=run.measurements | others)


def _tasks(run: Snapshot) -> dict[str, Measurement]:
    return {name: m for name, m in run.measurements.items() if m.header.kind == "task" and m.records}


def kernel_checksum(backend: str | None) -> str | None:
    """Of the file of a user's kernel, which may be edited with no commit. The engine has imported it by now."""
    place = (backend or "").rpartition(":")[0]
    path = Path(getattr(sys.modules.get(place), "__file__", None) or place)
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None


def carry_over(earlier: Snapshot, run: Snapshot) -> None:
    """Takes the tasks' finished items, if it is sure that this run would measure them the same way."""
    before, after = _conditions(earlier.manifest), _conditions(run.manifest)
    for key in after:
        if before.get(key) != after[key]:
            raise UsageError(f"Cannot resume: {key} was {before.get(key)} and is now {after[key]}. Drop --resume.")
    for name, measurement in run.measurements.items():
        old = earlier.measurements.get(name)
        if old and old.records and measurement.header.kind == "task":
            if old.header.protocol != measurement.header.protocol or old.header.gate != measurement.header.gate:
                raise UsageError(f"Cannot resume: the items or settings of {name} have changed. Drop --resume.")
            measurement.records = old.records
            measurement.header.about["in_order"] = old.header.about.get("in_order")


def _conditions(manifest: Manifest) -> dict[str, object]:
    ran = {f"the {key} that ran": manifest.ran.get(key) for key in ("revision", "engine_version", "dtype", "quant")}
    environment = manifest.environment
    code = {"the git commit": environment.get("git_commit"), "the kernel's checksum": environment.get("kernel")}
    return manifest.requested | ran | environment.get("libraries", {}) | code
