"""Measuring an original and its quantized candidates, one after another, for a table of what each loses."""

import os.path
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from moecheck.checks.judging import judge
from moecheck.checks.losses import Losses, losses
from moecheck.checks.protocol import follow_baseline
from moecheck.checks.registry import kind_of, read_snapshot
from moecheck.compare.verdict import CheckResult
from moecheck.config.loading import with_target
from moecheck.config.recipe import Recipe, ScanSettings
from moecheck.engines.model_files import ModelFiles
from moecheck.errors import NoVerdict, UsageError
from moecheck.pipeline import gate, runner
from moecheck.pipeline.planning import plan_checks
from moecheck.pipeline.trail import Trail
from moecheck.progress import say
from moecheck.store import places
from moecheck.store.folder import check_destination, is_snapshot
from moecheck.store.snapshot import Snapshot
from moecheck.supervision.supervisor import IN_PROCESS, Send, Supervisor


def compare(sides: Sequence[str], recipe: Recipe, out: Path | None, supervisor: Supervisor = IN_PROCESS) -> Losses:
    """`sides` are models or snapshots, the original first. Each model's run is kept in a folder under `out`."""
    names, out = _names(sides), out or places.new_run_folder()
    snapshots = {side: read_snapshot(Path(side)) for side in sides if is_snapshot(Path(side))}
    models = {side: ModelFiles(side, None) for side in sides if side not in snapshots}
    folders = {side: out / places.safe_name(name.replace("/", "--")) for side, name in zip(sides, names, strict=True)}
    checks = [check for check in recipe.checks if kind_of(check) in ("replay", "task")]
    for side, files in models.items():  # every refusal comes before the long work
        if not files.config:
            raise UsageError(f"{side} is no model, having no config.json, and no snapshot, having no manifest.json.")
        if not checks:
            raise UsageError("compare measures replay and tasks, and none of them is asked for. Add one to --only.")
        check_destination(folders[side], replace_baseline=False)
    for side, files in models.items():
        say(f"measuring {side}")
        has_original = sides[0] in models and side != sides[0] and files.stored.quant != "none"
        # Garbled replies are a loss to be measured here, and no reason to stop.
        settings = {"allow_garbled": True, "scan": ScanSettings(original=sides[0] if has_original else None)}
        own = with_target(recipe, {"model": side}).with_only(checks).model_copy(update=settings)
        snapshots[side] = _measure(own, snapshots.get(sides[0]), folders[side], supervisor)
    found = losses(names, [snapshots[side] for side in sides])
    if models:
        found.notes.append(f"The runs are in {out}, and can stand for their models in another comparison.")
    return found


def _measure(recipe: Recipe, original: Snapshot | None, folder: Path, supervisor: Supervisor) -> Snapshot:
    snapshot, verdict = gate.measured(partial(_run, recipe, original), Trail(recipe), supervisor)
    gate.store(snapshot, verdict, None, folder)
    stopped = [check for check in verdict.checks if _is_stopped(check)]
    if stopped:
        raise NoVerdict(f"{recipe.target.model} could not be measured: {stopped[0].summary}")
    return snapshot


def _run(recipe: Recipe, original: Snapshot | None, send: Send) -> gate.Judged:
    with gate.opened(recipe) as engine:
        plans = plan_checks(recipe, engine)
        if original:
            follow_baseline(plans, original)
        snapshot = runner.start_snapshot(recipe, engine, plans)
        runner.Runner(engine, snapshot, keep_going=True, send=send).measure(plans)
    return snapshot, judge(None, snapshot)


def _names(sides: Sequence[str]) -> list[str]:
    """The last step of each path or hub id, if that tells them apart."""
    if len(set(sides)) < len(sides):
        raise UsageError(f"{max(sides, key=sides.count)} is named twice. Name each once.")
    short = [Path(os.path.abspath(side)).name for side in sides]  # noqa: PTH100 (a link keeps its own name)
    return short if len(set(short)) == len(short) else list(sides)


def _is_stopped(check: CheckResult) -> bool:
    return (check.status == "error" and not check.is_inconclusive) or check.name == "process"
