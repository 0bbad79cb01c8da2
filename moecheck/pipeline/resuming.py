"""Saving a run while it goes, and going on from one that broke off."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from moecheck.checks.registry import read_snapshot
from moecheck.config.recipe import Recipe
from moecheck.config.target import Target
from moecheck.errors import UsageError
from moecheck.pipeline.fingerprint import fingerprint
from moecheck.store import folder
from moecheck.store.loaded_code import LOADED_CODE, changed_file
from moecheck.store.places import RUNS
from moecheck.store.ran import Ran
from moecheck.store.snapshot import Manifest, Measurement, Snapshot, digest

MIN_SECONDS_BETWEEN_SAVES = 4
MAX_TIME_FOR_SAVES = 0.05
FINGERPRINT = "fingerprint"  # in a manifest's environment
EVIDENCE = ("model", "revision", "engine_version", "backend", "dtype", "quant", "activations", "kv_cache", "tp", "ep")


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
    earlier = read_snapshot(out)
    if LOADED_CODE in earlier.manifest.files:
        earlier.attachments[LOADED_CODE] = folder.read_attachment(out, LOADED_CODE)
    return earlier if any(task.records for task in _tasks(earlier).values()) else None


def with_kept_items(run: Snapshot, earlier: Snapshot | None) -> Snapshot:
    """The run as it is stored: with the earlier one's tasks that it left out, or did not come to."""
    if not earlier:
        return run
    if not run.measurements:
        return earlier
    others = {name: task for name, task in _tasks(earlier).items() if name not in run.measurements}
    return replace(run, measurements=run.measurements | others)


def _tasks(run: Snapshot) -> dict[str, Measurement]:
    return {name: m for name, m in run.measurements.items() if m.header.kind == "task"}


def conditions(target: Target, ran: Ran) -> dict[str, str]:
    """With what only the engine can tell: a hub model's commit, and how a server that is attached to was started."""
    stated = ran.model_dump()
    return fingerprint([target]) | {f"the {key} that ran": digest(stated.get(key)) for key in EVIDENCE}


def loaded_code_of(run: Snapshot) -> dict[str, str]:
    return json.loads(run.attachments.get(LOADED_CODE, b"{}"))


def carry_over(earlier: Snapshot, run: Snapshot) -> None:
    """Takes the tasks' finished items, if it is sure that this run would measure them the same way."""
    before, after = earlier.manifest.environment.get(FINGERPRINT), run.manifest.environment[FINGERPRINT]
    if not isinstance(before, dict):
        raise UsageError(
            "Cannot resume: the run was stored with no fingerprint, as by an earlier release, so nothing says that the "
            "weights and the kernel are the same. Finish it with that release, or drop --resume."
        )
    if changed := [name for name in after | before if before.get(name) != after.get(name)]:
        raise UsageError(f"Cannot resume after a change of {', '.join(changed)}. Drop --resume.")
    if file := changed_file(loaded_code_of(earlier)):
        raise UsageError(f"Cannot resume after a change of {file}, which the kernel loaded. Drop --resume.")
    for name, old in _tasks(earlier).items():
        if old.records and (measurement := run.measurements.get(name)):
            if old.header.protocol != measurement.header.protocol or old.header.gate != measurement.header.gate:
                raise UsageError(f"Cannot resume: the items or settings of {name} have changed. Drop --resume.")
            measurement.records = old.records
            measurement.header.about["in_order"] = old.header.about.get("in_order")
