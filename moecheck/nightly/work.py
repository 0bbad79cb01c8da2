"""What is done for a cell."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from moecheck.checks.judging import judge
from moecheck.checks.registry import read_snapshot
from moecheck.compare.verdict import CheckResult, Verdict
from moecheck.config.recipe import Recipe
from moecheck.engines import open_engine
from moecheck.errors import UsageError
from moecheck.nightly.cells import Cell
from moecheck.nightly.summary import figures_of, judged_checks, summarize
from moecheck.pipeline import gate, runner
from moecheck.pipeline.accepting.proposal import comparable_part
from moecheck.pipeline.baselines import find_baseline
from moecheck.pipeline.planning import plan_checks
from moecheck.pipeline.trail import Trail
from moecheck.reports.command import invoked_as
from moecheck.reports.text import inert
from moecheck.store import folder, places
from moecheck.store.places import first_folder
from moecheck.store.snapshot import Snapshot, digest
from moecheck.supervision.supervisor import Send, Supervisor


@dataclass
class Outcome:
    fields: dict[str, Any] = field(default_factory=dict)  # of the cell's Result
    snapshot: Snapshot | None = None


class _HasBaseline(UsageError):
    """So there is none to record."""


def check_cell(cell: Cell, out: Path, supervisor: Supervisor) -> Outcome:
    with invoked_as(cell.command):
        verdict = gate.run(cell.recipe, out=out, keep_going=True, in_a_night=True, supervisor=supervisor)
    run = with_all_files(out)
    fields = summarize(verdict)
    fields["judged"] = judged_checks(verdict, run)
    if verdict.baseline:
        baseline = find_baseline(cell.recipe.name, verdict.ran)
        manifest = folder.read_manifest(baseline)
        fields["versions"]["baseline"] = digest([manifest.files, manifest.accepted])[:8]
        if folder.is_snapshot(first_folder(baseline)):
            first = read_snapshot(first_folder(baseline))
            if (part := comparable_part(first, run)).measurements:
                _add_drift(fields, verdict, judge(first, part).checks)
    return Outcome(fields, run)


def record_cell(cell: Cell, out: Path, supervisor: Supervisor) -> Outcome:
    """With a snapshot only if its baseline is missing, and it is fit to be one."""
    try:
        snapshot, verdict = gate.supervised(partial(_record_if_missing, cell.recipe), Trail(cell.recipe), supervisor)
    except _HasBaseline:
        return Outcome()
    return Outcome(summarize(verdict), snapshot if verdict.outcome == "pass" else None)


def with_all_files(out: Path) -> Snapshot:
    snapshot = read_snapshot(out)
    snapshot.attachments = {name: folder.read_attachment(out, name) for name in snapshot.manifest.files}
    return snapshot


def _record_if_missing(recipe: Recipe, send: Send) -> gate.Judged:
    with closing(open_engine(recipe.target)) as engine:
        if places.look_for_baseline(recipe.name, engine.ran()):
            raise _HasBaseline
        return runner.record(recipe, engine, plan_checks(recipe, engine), send)


def _add_drift(fields: dict[str, Any], verdict: Verdict, against_first: list[CheckResult]) -> None:
    passing = {check.name for check in verdict.checks if check.status == "pass"}
    fields["drift"] = [
        inert(f"Against the first baseline, {check.name} fails. {check.findings[-1].message}")
        for check in against_first
        if check.findings and check.name in passing
    ]
    figures = figures_of([check for check in against_first if check.name == "replay"])
    fields["figures"] |= {f"{name} from the first baseline": figure for name, figure in figures.items()}
