"""A history as Markdown and as CSV."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from moecheck.reports.history.kinds import LOCATING_CHECKS
from moecheck.reports.history.overview import SECTIONS, Grid, Overview
from moecheck.reports.history.standing import NOT_RUN, Standing
from moecheck.reports.history.story import command_to_recheck, story
from moecheck.reports.history.tonight import stored_verdict
from moecheck.reports.markdown import MARKS, bullets, code, document, escape, table
from moecheck.reports.text import inert
from moecheck.store.history import Result

FORMULA = re.compile(r"^(?=\s*[=+\-@])")


def history_markdown(overview: Overview, history: Path | None = None) -> str:
    drift = bullets(f"**{escape(cell.label)}:** {escape(line)}" for cell in overview.drifting for line in cell.drift)
    left = bullets(f"**{escape(cell.label)}:** {escape(line)}" for cell, line in overview.no_longer_run)
    return document(
        [
            f"## {MARKS[overview.outcome]} moecheck: {overview.headline}",
            escape(overview.scope),
            *(block for state in SECTIONS for block in _section(overview, state, history)),
            *(["### Slow drift", drift] if drift else []),
            *(block for grid in overview.grids() for block in (f"### {escape(grid.title)}", _grid(grid))),
            *(["### No longer run", left] if left else []),
        ]
    )


def history_csv(results: Sequence[Result]) -> str:
    import pandas

    return pandas.DataFrame(map(_row, results)).to_csv(index=False, lineterminator="\n")


def _section(overview: Overview, state: str, history: Path | None) -> Iterator[str]:
    for kind, cells in overview.by_kind(state).items():
        yield f"### {state.capitalize()}" + (f": {escape(kind)}" if kind else "")
        yield "\n".join(line for cell in cells for line in _entry(cell, history))
    if state == NOT_RUN and overview.missed:
        yield "" if overview.by_kind(state) else f"### {state.capitalize()}"
        for why, cells in overview.missed.items():
            yield from (escape(why), bullets(f"**{escape(cell.label)}**" for cell in cells))


def _entry(cell: Standing, history: Path | None) -> Iterator[str]:
    chapters, report = story(cell), None
    if history and cell.latest.is_broken and not cell.latest.problems:  # release 1 kept the rest in the verdict alone
        report = stored_verdict(history, cell.latest)
    lead = cell.why_unknown or chapters[0].reasons.pop(0)
    yield f"- **{escape(cell.label)}**: {escape(lead)}"
    for check in report.verdict.checks if report else []:
        if check.name in LOCATING_CHECKS and check.findings and check.findings[0].message != lead:
            yield f"  - {check.name}: {escape(check.findings[0].message)}"
    for chapter in chapters:
        lines = [*map(escape, chapter.reasons), *(f"{name}: {escape(fact)}" for name, fact in chapter.facts)]
        if chapter.heading:
            yield f"  - **{chapter.heading}:** {lines.pop(0)}"
        yield from (f"{'    ' if chapter.heading else '  '}- {line}" for line in lines)
    if cell.unresolved:
        yield f"  - to run it alone: {code(command_to_recheck(cell, report))}"


def _grid(grid: Grid) -> str:
    rows = (
        [escape(backend), *(f"{MARKS[cell.status]} {escape(cell.word)}" if cell else "" for cell in cells)]
        for backend, cells in grid.rows.items()
    )
    return table(["Backend", *map(escape, grid.quants)], rows)


def _row(result: Result) -> dict[str, Any]:
    row = result.model_dump(mode="json", exclude={"format_version", "fingerprint", "versions", "figures"})
    row["judged"] = list(result.judged or {})
    row["problems"] = [": ".join(filter(None, (each.check, each.reason))) for each in result.problems]
    row |= {name: "; ".join(value) for name, value in row.items() if isinstance(value, list)}
    for name, figure in result.figures.items():
        row |= {name: figure.value, f"{name} (low)": figure.low, f"{name} (high)": figure.high}
        row |= {f"{name} (lowest passing)": figure.lowest_passing, f"{name} (highest passing)": figure.highest_passing}
        row[f"{name} (statistic)"] = figure.statistic or None
    row |= {f"version: {name}": version for name, version in result.versions.items()}
    return {_as_text(name): _as_text(value) for name, value in row.items() if value is not None or name in vars(result)}


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    return FORMULA.sub("'", inert(value)) if isinstance(value, str) else value
