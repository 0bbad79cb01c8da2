"""One night from start to end."""

import json
import shlex
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from moecheck.checks.registry import NEED_NO_BASELINE
from moecheck.compare.verdict import Verdict
from moecheck.errors import NoVerdict
from moecheck.nightly.cells import Cell
from moecheck.nightly.isolation import Work
from moecheck.nightly.ledger import Ledger
from moecheck.nightly.work import Outcome, check_cell, record_cell
from moecheck.pipeline.gate import remove_reports
from moecheck.pipeline.resuming import loaded_code_of
from moecheck.progress import say
from moecheck.reports.command import portable_arguments
from moecheck.reports.files import JUNIT, VERDICT, rendered
from moecheck.reports.history.kinds import CANNOT_RUN
from moecheck.reports.junit import junit
from moecheck.reports.run_report import decode
from moecheck.reports.text import inert
from moecheck.store import folder, places
from moecheck.store.atomic import write_atomically, writing
from moecheck.store.history import cell_stem
from moecheck.store.snapshot import Manifest, Snapshot

Run = Callable[[Work, Sequence[Cell]], Generator[tuple[Cell, Outcome]]]

PRECISION = {"model", "revision", "engine", "dtype", "quant"}


def run_cells(cells: Sequence[Cell], run: Run, ledger: Ledger, out: Path) -> None:
    waiting = [cell for cell in cells if ledger.is_pending(cell.name)]
    done = len(cells) - len(waiting)
    if done:
        _say(f"Resuming {ledger.folder}: {done} of {len(cells)} cells are done.")
    remove_junit(out)
    for cell in waiting:
        remove_reports(out / cell_stem(cell.name))
    for cell in waiting:
        folder.check_destination(out / cell_stem(cell.name), replace_baseline=False)
    with closing(run(check_cell, waiting)) as outcomes:
        for number, (cell, outcome) in enumerate(outcomes, start=done + 1):
            _store(outcome, out / cell_stem(cell.name))
            if outcome.snapshot:
                ledger.note_loaded_code(loaded_code_of(outcome.snapshot))
            if cell.expected_unavailable and outcome.fields.get("kind") == CANNOT_RUN:
                outcome.fields["status"] = "skipped"
            files = outcome.snapshot.attachments if outcome.snapshot else {}
            fields = {"judged": {}, "command": shlex.join(["moecheck", *cell.command])} | outcome.fields
            result = ledger.add(cell.name, fields, files.get(VERDICT))
            _say(f"[{number}/{len(cells)}] {cell.name}: {result.kind or result.status} ({result.seconds:.0f} s)")


def remove_junit(out: Path) -> None:
    """An earlier night's. A single run's is removed only by a run, with its other reports."""
    if out.is_dir() and not folder.is_snapshot(out):
        with writing(out):
            (out / JUNIT).unlink(missing_ok=True)


def write_junit(verdict: Verdict, out: Path) -> None:
    with _unless_failing(verdict.outcome):
        write_atomically(out / JUNIT, junit(verdict))


def record_missing(cells: Sequence[Cell], run: Run) -> list[str]:
    """Each is recorded on the first cell that needs it. Returns what was done, in words."""
    firsts: dict[str, Cell] = {}
    for cell in cells:
        if not (cell.recipe.target.inject or cell.expected_unavailable or set(cell.recipe.checks) <= NEED_NO_BASELINE):
            firsts.setdefault(cell.recipe.target.model_dump_json(include=PRECISION), cell)
    with closing(run(record_cell, list(firsts.values()))) as finished:
        outcomes = {cell.name: outcome for cell, outcome in finished}
    # In the matrix's order, whichever finished first: two engines may need the same baseline.
    notes = [_keep(cell, outcomes[cell.name]) for cell in firsts.values()]
    return list(filter(None, notes))


def _store(outcome: Outcome, place: Path) -> None:
    if not (outcome.snapshot or folder.is_snapshot(place)):  # an earlier night's must not pass for this one's
        return
    snapshot = outcome.snapshot or Snapshot(Manifest())
    with _unless_failing(outcome.fields["status"]):
        _rewrite_reports(snapshot, *portable_arguments([str(place)]))
        try:
            folder.write_snapshot(snapshot, place)
        except NoVerdict:
            _rewrite_reports(snapshot, None)  # the history still gets the verdict
            raise


def _rewrite_reports(snapshot: Snapshot, place: str | None) -> None:
    """They were made in a temporary folder, perhaps on another machine, and must name where the snapshot lies now."""
    if VERDICT not in snapshot.attachments:
        return
    uncommitted = bool(snapshot.manifest.environment.get("git_uncommitted"))
    document = json.loads(snapshot.attachments[VERDICT]) | {"snapshot": place, "uncommitted": uncommitted}
    snapshot.attachments |= rendered(decode(json.dumps(document), Path(VERDICT)))


def _keep(cell: Cell, outcome: Outcome) -> str | None:
    if not outcome.snapshot:
        return outcome.fields.get("reason") and f"No baseline was recorded on {cell.name}: {outcome.fields['reason']}"
    baseline = places.baseline_folder(cell.recipe.name, outcome.snapshot.manifest.ran)
    with folder.locked(baseline):
        if folder.is_snapshot(baseline):
            return None
        folder.write_baseline(outcome.snapshot, baseline, replace=False)
    return f"Recorded {baseline} on {cell.name}."


@contextmanager
def _unless_failing(outcome: str) -> Iterator[None]:
    """A folder that cannot be written is no verdict, unless there is a failure to tell."""
    try:
        yield
    except NoVerdict as error:
        if outcome != "fail":
            raise
        _say(f"moecheck: {error}")


def _say(line: str) -> None:
    say(inert(line))
