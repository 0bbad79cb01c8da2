"""The verdict on a terminal, or in a CI log."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import StringIO

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from moecheck.compare.verdict import CheckResult, SideBySide, Table, Verdict
from moecheck.reports.advice import lead, what_it_is
from moecheck.reports.text import for_log, plain
from moecheck.reports.wording import DIVERGENCE_MARK, FINDINGS_SHOWN, Excerpt, excerpts, facts, headline, prompt_end

STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold yellow", "skipped": "dim"}
LOG_WIDTH = 120


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else LOG_WIDTH, highlight=False)


@contextmanager
def printing() -> Iterator[Console]:
    """A console for output that holds a model's text."""
    out = console()
    with out.capture() as capture:
        yield out
    sys.stdout.write(for_log(capture.get()))


def print_verdict(verdict: Verdict) -> None:
    with printing() as out:
        _lay_out(out, verdict)


def verdict_text(verdict: Verdict) -> str:
    text = StringIO()
    _lay_out(Console(file=text, width=LOG_WIDTH, highlight=False, color_system=None, force_jupyter=False), verdict)
    return for_log(text.getvalue())


def render_table(table: Table) -> RichTable:
    rendered = RichTable(title=plain(table.title) or None, title_justify="left", box=box.MARKDOWN, show_edge=False)
    for column in table.columns:
        rendered.add_column(plain(column), overflow="fold")
    for row in table.rows:
        rendered.add_row(*(plain(cell) for cell in row))
    return rendered


def _lay_out(out: Console, verdict: Verdict) -> None:
    _print_lead(out, verdict)
    for name, fact in facts(verdict):
        style = "yellow" if name == "unverified" else ""
        out.print(Text.assemble((f"{name:<11}", style or "dim"), plain(fact, style)), soft_wrap=True)
    for check in verdict.checks:
        out.print()
        _print_check(out, check)
    out.print()
    for note in verdict.notes:
        out.print(plain(note, "yellow"), soft_wrap=True)
    if any(check.tables or check.texts for check in verdict.checks):  # these scroll the first lines out of sight
        _print_lead(out, verdict)
    out.print(plain(headline(verdict), STYLES[verdict.outcome]), soft_wrap=True)


def _print_lead(out: Console, verdict: Verdict) -> None:
    lines = lead(verdict)
    for name, line in lines:
        _print_line(out, plain(f"{name:<11}", STYLES[verdict.outcome]), plain(line))
    if lines:
        out.print()


def _print_check(out: Console, check: CheckResult) -> None:
    status = plain(f"{check.status.upper():<9}", STYLES[check.status])
    _print_line(out, status, Text.assemble(plain(check.name, "bold"), "  ", plain(check.summary)))
    if description := what_it_is(check):
        _print_line(out, Text("  "), plain(description, "dim"))
    for finding in check.findings[:FINDINGS_SHOWN]:
        _print_line(out, plain("  ✗ ", "red"), plain(finding.message, "red"))
    if (more := len(check.findings) - FINDINGS_SHOWN) > 0:
        _print_line(out, Text("  "), plain(f"... and {more} more; the JSON lists all", "red"))
    for note in check.notes:
        _print_line(out, Text("  "), plain(note, "dim"))
    blocks: list[RenderableType] = [
        *map(render_table, check.tables),
        *([_side_by_side(check.texts)] if check.texts else []),
    ]
    for block in blocks:
        out.print(Padding.indent(block, 2))


def _print_line(out: Console, label: Text, rest: Text) -> None:
    """In a log it stays one line, for grep. A terminal would break it in mid-word."""
    lines = rest.wrap(out, max(out.width - len(label), 20), overflow="fold") if out.is_terminal else [rest]
    for number, line in enumerate(lines):
        out.print(Text.assemble(" " * len(label) if number else label, line), soft_wrap=True)


def _side_by_side(texts: Sequence[SideBySide]) -> RichTable:
    is_paired = any(text.other is not None for text in texts)
    against_baseline = is_paired and all(text.labels[0] == "baseline" for text in texts if text.other is not None)
    table = RichTable(box=box.SQUARE, show_lines=True, expand=True)
    for column in ("prompt", *(("baseline", "candidate") if against_baseline else ("reply", "other")[: 1 + is_paired])):
        table.add_column(column, ratio=1, overflow="fold")
    for text in texts:
        head = Text("\n").join(filter(None, [plain(text.title, "bold"), plain(prompt_end(text))]))
        sides = excerpts(text)
        cells = [_marked(side, style) for side, style in zip(sides, ("green", "red"), strict=False)]
        if len(sides) > 1 and not against_baseline:
            cells = [plain(f"{side.label}: ") + cell for side, cell in zip(sides, cells, strict=True)]
        table.add_row(head, *cells)
    return table


def _marked(excerpt: Excerpt, style: str) -> Text:
    if not (excerpt.shared or excerpt.diverged):
        return Text("(empty)", "italic")
    if excerpt.diverged is None:
        return plain(excerpt.shared)
    return Text.assemble(plain(excerpt.shared), (DIVERGENCE_MARK, "bold reverse"), plain(excerpt.diverged, style))
