"""The verdict as GitHub's and GitLab's Markdown, short enough for a pull request."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from moecheck.compare.verdict import CheckResult, SideBySide, Table
from moecheck.reports.advice import PURPOSE, lead, what_it_is
from moecheck.reports.environment import device_kernels, origin
from moecheck.reports.run_report import RunReport
from moecheck.reports.text import inert
from moecheck.reports.wording import (
    CHARACTERS_SHOWN,
    DIVERGENCE_MARK,
    FINDINGS_SHOWN,
    STATUS_WORDS,
    TEXTS_SHOWN,
    Excerpt,
    excerpts,
    facts,
    headline,
    placeholder_note,
    prompt_end,
    shortened,
)

MAX_PULL_REQUEST = 60_000  # bytes; GitHub takes 65,536 characters, and the author has some to write too
MAX_UNFOLDED = 200  # characters, of a line of the environment
DEVICE_KERNELS_SHOWN = 40
LEFT_OUT = "The longest parts are left out, to fit GitHub's size limit. The run's report.html has them."
MARKS = {"pass": "✅", "fail": "❌", "error": "⚠️", "skipped": "➖", "pending": "⏳"}
MARKUP = re.compile(
    r"[\\`*\[\]|~$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # inside a word it does nothing
    r"|:(?=//)|(?<=www)\."  # bare links
    r"|^[-+#=:]"
)
NUMBERED = re.compile(r"^\d+(?=[.)](?: |$))")
MENTION = re.compile(r"@(?=\w)|[#!](?=\d)")  # GitHub and GitLab link these whatever escapes them


def escape(text: str) -> str:
    escaped = MARKUP.sub(r"\\\g<0>", html.escape(inert(text).strip(), quote=False))
    return MENTION.sub(r"\g<0><!---->", NUMBERED.sub(r"\g<0>\\", escaped))


def code(text: str) -> str:
    """Not backticks: inside those nothing can be escaped."""
    return f"<code>{escape(text)}</code>" if text.strip() else ""


def with_commands(text: str) -> str:
    """Escape a message, and show as code what it has between backticks."""
    return re.sub(r"\\`(.+?)\\`", r"<code>\1</code>", escape(text))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def document(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def verdict_markdown(report: RunReport, max_bytes: int = MAX_PULL_REQUEST) -> str:
    verdict = report.verdict
    rows = [
        [f"{MARKS[check.status]} {STATUS_WORDS[check.status]}", f"**{escape(check.name)}**", escape(check.summary)]
        for check in verdict.checks
    ]
    remarks = [f"{escape(check.name)}: {with_commands(note)}" for check in verdict.checks for note in check.notes]
    what_ran = [(name, fact) for name, fact in facts(verdict) if name != "evidence"]  # which is folded
    environment = origin(report)
    short = [(name, fact) for name, fact in environment if len(fact) <= MAX_UNFOLDED]
    long = [(name, fact) for name, fact in environment if len(fact) > MAX_UNFOLDED]
    blocks = [
        f"### {MARKS[verdict.outcome]} moecheck {escape(headline(verdict))}",
        *(f"**{name}:** {with_commands(line)}" for name, line in lead(verdict)),
        _command(report.command),
        escape(placeholder_note(report)),
        _facts([*what_ran, *short]),
        table(["Result", "Check", "Measured"], rows),
        *(f"> {with_commands(note)}" for note in verdict.notes),
        *(block for check in verdict.checks for block in _evidence(check)),
        *(_device_kernels(title, names) for title, names in device_kernels(verdict.ran)),
        _folded(", ".join(name for name, _ in long).capitalize(), _facts(long)),
        _folded("From the server's log", _fenced(verdict.ran.evidence)),
        _folded("Limits and notes", bullets(remarks)),
        PURPOSE,
    ]
    return _document_within(max_bytes, blocks)


def giving_up_markdown(outcome: str, message: str, command: str) -> str:
    title = f"### {MARKS[outcome]} moecheck {STATUS_WORDS[outcome].upper()}"
    return document([title, _command(command), escape(message)])


def _document_within(max_bytes: int, blocks: list[str]) -> str:
    """Leave out the largest blocks, each one whole, since a cut would leave a fence or a fold open."""
    text = document(blocks)
    for largest in sorted(blocks[1:], key=len, reverse=True):
        if len(text.encode()) <= max_bytes:
            break
        blocks = [block for block in blocks if block != largest]
        text = document([*blocks, LEFT_OUT])
    return text


def _facts(pairs: Iterable[tuple[str, str]]) -> str:
    return bullets(f"**{name}:** {escape(fact)}" for name, fact in pairs)


def _device_kernels(title: str, names: Sequence[str]) -> str:
    lines = [shortened(name, CHARACTERS_SHOWN) for name in names[:DEVICE_KERNELS_SHOWN]]
    if len(names) > DEVICE_KERNELS_SHOWN:
        lines.append(f"... and {len(names) - DEVICE_KERNELS_SHOWN} more")
    return _folded(f"Device kernels ({len(names)})", f"Seen by the profiler in {escape(title)}:\n\n{_fenced(lines)}")


def _evidence(check: CheckResult) -> Iterator[str]:
    findings = [escape(finding.message) for finding in check.findings[:FINDINGS_SHOWN]]
    if len(check.findings) > FINDINGS_SHOWN:
        findings.append(f"... and {len(check.findings) - FINDINGS_SHOWN} more")
    if findings or check.tables:
        yield f"#### {escape(check.name)}"
    yield escape(what_it_is(check))
    yield bullets(findings)
    yield from map(figures, check.tables)
    if check.texts:
        texts = _side_by_side(check.texts[:TEXTS_SHOWN])
        yield texts if findings else _folded(f"Replies in {html.escape(inert(check.name))}", texts)


def figures(shown: Table) -> str:
    body = table(list(map(escape, shown.columns)), [list(map(escape, row)) for row in shown.rows])
    return f"{escape(shown.title)}:\n\n{body}" if shown.title else body


def _side_by_side(texts: Sequence[SideBySide]) -> str:
    sides = [excerpts(pair) for pair in texts]
    labels = [side.label for side in max(sides, key=len)]
    rows = []
    for pair, shown in zip(texts, sides, strict=True):
        cells = [_marked(side, label) for side, label in zip(shown, labels, strict=False)]
        head = "<br>".join(filter(None, [escape(pair.title), code(prompt_end(pair))]))
        rows.append([head, *cells, *[""] * (len(labels) - len(cells))])
    return table(["Prompt", *(escape(label.capitalize()) for label in labels)], rows)


def _marked(excerpt: Excerpt, column: str) -> str:
    label = "" if excerpt.label == column else f"{escape(excerpt.label)}: "
    if not (excerpt.shared + (excerpt.diverged or "")).strip():
        return f"{label}*(empty)*"
    diverged = "" if excerpt.diverged is None else f" {DIVERGENCE_MARK} <b>{code(excerpt.diverged)}</b>"
    return (label + code(excerpt.shared) + diverged).strip()


def _command(command: str) -> str:
    return _fenced([command], "sh") if command else ""


def _fenced(lines: Sequence[str], language: str = "text") -> str:
    text = "\n".join(map(inert, lines))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}" if text else ""


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>" if body else ""
