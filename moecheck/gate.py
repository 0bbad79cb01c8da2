"""One run from start to end: find the baseline, measure, judge, and store the snapshot with its reports."""

from contextlib import closing
from pathlib import Path

from moecheck import runner
from moecheck.checks.judging import judge
from moecheck.checks.verdict import Verdict
from moecheck.config.recipe import Recipe
from moecheck.engines import open_engine
from moecheck.errors import UsageError
from moecheck.reports.files import report_files
from moecheck.store import folder, places
from moecheck.store.snapshot import Snapshot


def run(
    recipe: Recipe,
    *,
    baseline: Path | None = None,
    out: Path | None = None,
    no_baseline: bool = False,
    keep_going: bool = False,
) -> Verdict:
    if baseline and no_baseline:
        raise UsageError("--baseline and --no-baseline contradict each other. Drop one.")
    out = out or places.new_run_folder()
    folder.check_destination(out, replace_baseline=False)
    if baseline and baseline.resolve() == out.resolve():
        raise UsageError("--out names the baseline's folder, and no run changes a baseline. Name another.")
    stored = folder.read_snapshot(baseline) if baseline else None
    with closing(open_engine(recipe.target)) as engine:
        if not (baseline or no_baseline or set(recipe.checks) == {"audit"}):
            baseline = places.find_baseline(recipe.name, engine.ran())
            stored = folder.read_snapshot(baseline)
        snapshot = runner.measure(recipe, engine, runner.plan_checks(recipe, engine), stored, keep_going)
    verdict = judge(stored, snapshot)
    verdict.baseline = places.shown(baseline) if baseline else None
    store(snapshot, verdict, stored, out)
    return verdict


def store(snapshot: Snapshot, verdict: Verdict, baseline: Snapshot | None, out: Path) -> None:
    verdict.snapshot = str(out)
    snapshot.attachments |= report_files(verdict, snapshot, baseline)
    folder.write_snapshot(snapshot, out)
