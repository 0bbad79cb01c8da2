"""Reporting the replies that no healthy model writes. One is enough, so there is no test of significance."""

from dataclasses import replace

from moecheck.causes import Cause
from moecheck.checks.garble import around_collapse
from moecheck.compare.verdict import CheckResult, Finding, SideBySide

MAX_SHOWN = 4


def judge_collapses(result: CheckResult, collapsed: list[SideBySide], is_allowed: bool, cause: Cause) -> None:
    result.metrics["collapsed"] = [reply.title for reply in collapsed]
    if not collapsed:
        return
    shown = [replace(reply, text=around_collapse(reply.text)) for reply in collapsed[:MAX_SHOWN]]
    titles = [reply.title for reply in shown]
    if len(collapsed) > MAX_SHOWN:
        titles.append("...")
    count = "1 reply has" if len(collapsed) == 1 else f"{len(collapsed)} replies have"
    if is_allowed:
        result.notes.append(f"{count} collapsed, and garbling is allowed: {'; '.join(titles)}.")
        return
    result.findings.append(Finding(f"{count} collapsed into what no healthy model writes: {'; '.join(titles)}.", cause))
    result.texts[:0] = shown
