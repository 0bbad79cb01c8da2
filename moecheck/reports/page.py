"""One self-contained HTML page. A run's has no script; a history's adds its charts."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from moecheck.reports import advice, environment, heat_map, wording
from moecheck.reports.run_report import RunReport
from moecheck.reports.text import inert_lines

TEMPLATES = Path(__file__).with_name("templates")


def run_page(report: RunReport) -> str:
    return render("run.html", report=report)


def render(template: str, **values: Any) -> str:
    return _jinja().get_template(template).render(values)


@cache
def _jinja() -> Environment:
    jinja = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    edges = [f"{edge * 100:g}%" for edge in heat_map.EDGES]
    levels = [f"under {edges[0]}", *(f"{edge} or more" for edge in edges)]
    names = {str(number): level for number, level in enumerate(levels)}
    jinja.globals.update(advice=advice, environment=environment, wording=wording, zip=zip, EDGES=edges, LEVELS=names)
    jinja.filters["with_commands"] = _with_commands
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return jinja


def _with_commands(text: str) -> Markup:
    """Escape a message, and show as code what it has between backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(inert_lines(text)))))


def _as_text(value: Any) -> Any:
    """Escaping leaves control characters as they are."""
    return inert_lines(value) if isinstance(value, str) and not isinstance(value, Markup) else value
