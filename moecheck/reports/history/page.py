"""A history's page, with its trends drawn by Vega-Lite."""

import base64
import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import vl_convert
from markupsafe import Markup

from moecheck.reports.history import standing, story
from moecheck.reports.history.kinds import KINDS
from moecheck.reports.history.nights import Nights
from moecheck.reports.history.overview import SECTIONS, Overview
from moecheck.reports.history.tonight import stored_verdict
from moecheck.reports.page import TEMPLATES, render
from moecheck.reports.run_report import RunReport

MAX_SQUARES = 40_000  # in all heat maps; the gravest cells are drawn first


def history_page(history: Path, overview: Overview) -> str:
    cells = overview.gravest_first
    reports = [stored_verdict(history, cell.latest) for cell in cells]
    _ration_heat_maps(filter(None, reports))
    script = _script()
    return render(
        "history.html",
        overview=overview,
        stored=dict(zip(cells, reports, strict=True)),
        nights={cell: Nights(overview.schedule.timeline(cell.results)) for cell in cells},
        overdue_at=overview.schedule.overdue_at(overview.latest.job).isoformat(timespec="seconds"),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        standing=standing,
        story=story,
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
