"""A history as Markdown and as CSV."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from moecheck.reports.history.overview import SECTIONS, Grid, Overview
from moecheck.reports.history.standing import Standing
from moecheck.reports.markdown import MARKS, bullets, document, escape, table
from moecheck.reports.text import inert
from moecheck.store.history import Result

FORMULA = re.compile(r"^(?=\s*[=+\-@])")


def history_markdown(overview: Overview) -> str:
    drift = bullets(f"**{escape(cell.label)}:** {escape(line)}" for cell in overview.drifting for line in cell.drift)
    return document(
        [
            f"## {MARKS[overview.outcome]} moecheck: {overview.headline}",
            escape(overview.scope),
            *(block for state in SECTIONS for block in _section(overview, state)),
            *(["### Slow drift", drift] if drift else []),
            *(block for grid in overview.grids() for block in (f"### {escape(grid.title)}", _grid(grid))),
        ]
    )


def history_csv(results: Sequence[Result]) -> str:
    import pandas

    return pandas.DataFrame(map(_row, results)).to_csv(index=False, lineterminator="\n")


def _section(overview: Overview, state: str) -> Iterator[str]:
    for kind, cells in overview.by_kind(state).items():
        yield f"### {state.capitalize()}" + (f": {escape(kind)}" if kind else "")
        yield "\n".join(map(_entry, cells))


def _entry(cell: Standing) -> str:
    reason = f": {escape(cell.latest.reason)}" if cell.latest.reason else ""
    story = (f"  - {name}: {escape(fact)}" for name, fact in cell.story())
    return "\n".join([f"- **{escape(cell.label)}**{reason}", *story])


def _grid(grid: Grid) -> str:
    rows = (
        [escape(backend), *(f"{MARKS[cell.latest.status]} {escape(cell.word)}" if cell else "" for cell in cells)]
        for backend, cells in grid.rows.items()
    )
    return table(["Backend", *map(escape, grid.quants)], rows)


def _row(result: Result) -> dict[str, Any]:
    row = result.model_dump(mode="json", exclude={"format_version", "fingerprint", "versions", "figures"})
    row |= {name: "; ".join(value) for name, value in row.items() if isinstance(value, list)}
    for name, figure in result.figures.items():
        row |= {name: figure.value, f"{name} (low)": figure.low, f"{name} (high)": figure.high}
    row |= {f"version: {name}": version for name, version in result.versions.items()}
    return {_as_text(name): _as_text(value) for name, value in row.items() if value is not None or name in vars(result)}


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    return FORMULA.sub("'", inert(value)) if isinstance(value, str) else value
