"""Recording a baseline: only what passes against itself is stored, and nothing is replaced unasked."""

from functools import partial
from pathlib import Path

from moecheck.causes import Cause
from moecheck.compare.verdict import Verdict
from moecheck.config.recipe import Recipe
from moecheck.errors import UsageError
from moecheck.pipeline import gate, runner
from moecheck.pipeline.baselines import keep_first
from moecheck.pipeline.planning import plan_checks
from moecheck.pipeline.trail import Trail
from moecheck.store import folder, places
from moecheck.supervision.supervisor import IN_PROCESS, Send, Supervisor


def record(
    recipe: Recipe,
    baseline: Path | None = None,
    *,
    force: bool = False,
    by_name: bool = False,
    supervisor: Supervisor = IN_PROCESS,
) -> Verdict:
    snapshot, verdict = gate.supervised(partial(_record, recipe, baseline, force, by_name), Trail(recipe), supervisor)
    if verdict.outcome != "pass":
        note = "No baseline was recorded."
        if any(finding.cause == Cause.GARBLED for check in verdict.checks for finding in check.findings):
            note += " If this model writes so when healthy, pass --allow-garbled."
        verdict.notes.append(note)
        return verdict
    if recipe.target.inject and not force:
        raise UsageError("A fault was injected, so no baseline was recorded. Drop --inject, or pass --force.")
    baseline = Path(verdict.snapshot or "")
    with folder.locked(baseline):
        if force:
            keep_first(baseline)
        folder.write_baseline(snapshot, baseline, replace=force)
    verdict.notes.append(f"Recorded the baseline in {baseline}.")
    return verdict


def _record(recipe: Recipe, baseline: Path | None, force: bool, by_name: bool, send: Send) -> gate.Judged:
    """A passing verdict says under `snapshot` where the baseline belongs."""
    with gate.opened(recipe) as engine:
        plans = plan_checks(recipe, engine, by_name)
        baseline = baseline or places.baseline_folder(recipe.name, engine.ran())
        folder.check_destination(baseline, replace_baseline=force)
        snapshot, verdict = runner.record(recipe, engine, plans, send)
        gate.require_triggered(recipe, engine, verdict)
    if verdict.outcome == "pass":
        verdict.snapshot = str(baseline)
    elif kept := gate.keep_logs(recipe, engine):
        verdict.notes.append(kept)
    return snapshot, verdict
