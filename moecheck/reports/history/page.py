"""A history's page, with its trends drawn by Vega-Lite."""

import base64
import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import vl_convert
from markupsafe import Markup

from moecheck.reports.history import standing
from moecheck.reports.history.kinds import KINDS
from moecheck.reports.history.overview import SECTIONS, Overview
from moecheck.reports.history.tonight import stored_verdict
from moecheck.reports.page import TEMPLATES, render
from moecheck.reports.run_report import RunReport
from moecheck.reports.text import inert
from moecheck.store.history import Figure

MAX_SQUARES = 40_000  # in all heat maps; the gravest cells are drawn first


def history_page(history: Path, overview: Overview) -> str:
    cells = overview.gravest_first
    reports = [stored_verdict(history, cell.latest) for cell in cells]
    _ration_heat_maps(filter(None, reports))
    script = _script()
    return render(
        "history.html",
        overview=overview,
        cells=list(zip(cells, reports, strict=True)),
        anchors={(cell.latest.job, cell.latest.cell): f"cell-{number}" for number, cell in enumerate(cells)},
        trends=[_trends(cell) for cell in cells],
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        standing=standing,
        KINDS=KINDS,
        SECTIONS=SECTIONS,
    )


@cache
def _script() -> str:
    """trends.js with the library, whose code comes from vl-convert's own files."""
    return vl_convert.javascript_bundle((TEMPLATES / "trends.js").read_text(encoding="utf-8"))


def _ration_heat_maps(reports: Iterable[RunReport]) -> None:
    squares = 0
    for report in reports:
        if squares >= MAX_SQUARES:
            report.heat_map = None
        squares += sum(map(len, report.heat_map.levels)) if report.heat_map else 0


def _trends(cell: standing.Standing) -> dict[str, Any]:
    results = cell.results
    names = dict.fromkeys(name for result in results for name in result.figures)
    return {
        "nights": [inert(result.night) for result in results],
        "failed": [number for number, result in enumerate(results) if result.is_broken],
        "figures": [[inert(name), [_rounded(result.figures.get(name)) for result in results]] for name in names],
    }


def _rounded(figure: Figure | None) -> list[float] | None:
    """The value, then the limit or both ends of the band."""
    if figure is None:
        return None
    digits = 3 if figure.is_distance else 4
    return [float(f"{number:.{digits}g}") for number in (figure.value, figure.low, figure.high) if number is not None]
