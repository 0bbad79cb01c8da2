"""The verdict on a terminal, or in a CI log."""

import sys
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from moecheck.checks.verdict import CheckResult, SideBySide, Table, Verdict
from moecheck.reports.text import plain

STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold yellow", "skipped": "dim"}
HEADLINES = {"pass": "PASS", "fail": "FAIL", "error": "NO VERDICT"}
LOG_WIDTH = 120
FINDINGS_SHOWN, CHARACTERS_SHOWN = 8, 400
PARTING_MARK = "»"


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else LOG_WIDTH, highlight=False)


def print_verdict(verdict: Verdict) -> None:
    out = console()
    facts = {**_describe_target(verdict.ran), "baseline": verdict.baseline, "snapshot": verdict.snapshot}
    for name, fact in facts.items():
        if fact:
            out.print(Text.assemble((f"{name:<9}", "dim"), plain(fact)), soft_wrap=True)
    for check in verdict.checks:
        out.print()
        _print_check(out, check)
    out.print()
    for note in verdict.notes:
        out.print(plain(note, "yellow"), soft_wrap=True)
    failing = [check.name for check in verdict.checks if check.status == verdict.outcome != "pass"]
    out.print(
        plain(HEADLINES[verdict.outcome] + (f": {', '.join(failing)}" if failing else ""), STYLES[verdict.outcome])
    )


def render_table(table: Table) -> RichTable:
    rendered = RichTable(title=plain(table.title) or None, title_justify="left", box=box.MARKDOWN, show_edge=False)
    for column in table.columns:
        rendered.add_column(plain(column), overflow="fold")
    for row in table.rows:
        rendered.add_row(*(plain(cell) for cell in row))
    return rendered


def _describe_target(ran: Mapping[str, Any]) -> dict[str, str]:
    if not ran:
        return {}
    quant = f", {ran['quant']} weights ({ran['quantization']})" if ran.get("quantization") else ""
    backend = (
        f"{ran['backend']}: {ran['calls']} calls in {ran['layers_reached']} of {len(ran['moe_layers'])} MoE layers"
    )
    delegation = f", delegates to {', '.join(ran['delegates_to'])}" if ran.get("delegates_to") else ""
    return {"model": f"{ran['model']}, {ran['dtype']}{quant}, on {ran['device']}", "backend": backend + delegation}


def _print_check(out: Console, check: CheckResult) -> None:
    status = plain(f"{check.status.upper():<8}", STYLES[check.status])
    out.print(Text.assemble(status, " ", plain(check.name, "bold"), "  ", plain(check.summary)), soft_wrap=True)
    lines = [plain(f"✗ {finding.message}", "red") for finding in check.findings[:FINDINGS_SHOWN]]
    if len(check.findings) > FINDINGS_SHOWN:
        lines.append(plain(f"... and {len(check.findings) - FINDINGS_SHOWN} more; --json lists all", "red"))
    for line in [*lines, *(plain(note, "dim") for note in check.notes)]:
        out.print(Text("  ") + line, soft_wrap=True)
    blocks: list[RenderableType] = [
        *map(render_table, check.tables),
        *([_side_by_side(check.texts)] if check.texts else []),
    ]
    for block in blocks:
        out.print(Padding.indent(block, 2))


def _side_by_side(texts: Sequence[SideBySide]) -> RichTable:
    is_paired = any(text.other is not None for text in texts)
    against_baseline = is_paired and all(text.labels[0] == "baseline" for text in texts if text.other is not None)
    table = RichTable(box=box.SQUARE, show_lines=True, expand=True)
    for column in ("prompt", *(("baseline", "candidate") if against_baseline else ("reply", "other")[: 1 + is_paired])):
        table.add_column(column, ratio=1, overflow="fold")
    for text in texts:
        head = Text("\n").join(filter(None, [plain(text.title, "bold"), plain(text.prompt[-CHARACTERS_SHOWN:])]))
        if text.other is None:
            table.add_row(head, _marked(text.text, None, ""))
            continue
        shared = len(commonprefix([text.other, text.text]))
        cells = [_marked(text.other, shared, "green"), _marked(text.text, shared, "red")]
        if not against_baseline:
            cells = [Text.assemble((f"{label}: ", "dim"), cell) for label, cell in zip(text.labels, cells, strict=True)]
        table.add_row(head, *cells)
    return table


def _marked(text: str, parts_at: int | None, style: str) -> Text:
    if not text:
        return Text("(empty)", "italic " + style)
    if parts_at is None:
        return plain(text[:CHARACTERS_SHOWN])
    start = max(0, parts_at - CHARACTERS_SHOWN // 2)
    head, tail = (
        plain("..." * bool(start) + text[start:parts_at]),
        plain(text[parts_at : start + CHARACTERS_SHOWN], style),
    )
    return Text.assemble(head, (PARTING_MARK, "bold reverse"), tail)
