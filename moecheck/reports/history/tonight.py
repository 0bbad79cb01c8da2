"""A night as one verdict, with a check for each cell."""

from collections.abc import Sequence
from pathlib import Path

from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.config.matrix import AXES
from moecheck.reports.history.overview import Overview
from moecheck.reports.history.standing import PASSING, UNAVAILABLE, Standing, word_for
from moecheck.reports.history.story import Chapter, command_of, story
from moecheck.reports.run_report import RunReport, decode
from moecheck.store.history import Result, cell_stem, read_history, read_verdict, verdict_file
from moecheck.store.ran import Ran

METRICS = {*AXES, "name", "night", "kind", "exit_code", "seconds", "skipped", "unverified", "figures"}


def night_verdict(history: Path, results: Sequence[Result], out: Path) -> Verdict:
    first = results[0]
    so_far = [result for result in read_history(history, first.job) if result.started <= first.started]
    standings = {cell.latest.cell: cell for cell in Overview(so_far).cells}
    checks = [_as_check(standings[result.cell], stored_verdict(history, result), out) for result in results]
    note = f"Night {first.night} of job '{first.job}' is in the history, and `moecheck report` draws it."
    return Verdict({}, Ran(), checks, [note], snapshot=str(out))


def stored_verdict(history: Path, result: Result) -> RunReport | None:
    content = read_verdict(history, result)
    return None if content is None else decode(content, verdict_file(history, result))


def _as_check(standing: Standing, report: RunReport | None, out: Path) -> CheckResult:
    result = standing.latest
    assert result.status != "pending"
    metrics = result.model_dump(include=METRICS)
    snapshot = out / cell_stem(result.cell)
    metrics |= {"state": standing.state, "snapshot": str(snapshot) if snapshot.exists() else None}
    check = CheckResult(result.cell, word_for(result), metrics, otherwise=result.status)
    if standing.state == PASSING:
        check.summary += f" in {result.seconds:.0f} s"
    elif standing.state == UNAVAILABLE:
        check.summary += ", as expected"
    else:
        check.summary += f" ({standing.state})"
    if result.status == "fail":
        found = [finding for each in report.verdict.checks for finding in each.findings] if report else []
        check.findings = found or [Finding(result.reason, result.kind)]
    elif result.reason:
        check.summary += f": {result.reason}"
    chapters = story(standing)
    if len(chapters) == 1 and result.is_broken:  # the findings or the summary have its reasons
        chapters[0].reasons = []
    notes = [standing.why_unknown, *map(_in_a_line, chapters), *(f"Drift: {line}" for line in standing.drift)]
    if result.is_broken:
        notes.append(f"To run it alone: {command_of(result)}")
    check.notes = list(filter(None, notes))
    return check


def _in_a_line(chapter: Chapter) -> str:
    facts = "; ".join(f"{name}: {fact}" for name, fact in chapter.facts)
    heading = [f"{chapter.heading}:"] if chapter.heading else []
    return " ".join([*heading, *chapter.reasons, f"{facts[0].upper()}{facts[1:]}."])
