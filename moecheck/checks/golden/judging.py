"""Judging golden replies: their logprobs, and then their text."""

from typing import Any

import regex

from moecheck.causes import Cause
from moecheck.checks.golden.garbling import judge_garbling
from moecheck.checks.golden.logprobs import judge_logprobs
from moecheck.checks.golden.replies import Replies, Reply, by_place, came_as_text, diverges_at, read_rows
from moecheck.checks.golden.text_judging import judge_as_text
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.divergence import is_finite
from moecheck.compare.verdict import CheckResult, Finding, SideBySide, named
from moecheck.errors import UsageError
from moecheck.store.snapshot import Measurement

SECONDS_FOR_A_REGEX = 2


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    rows = read_rows(measured)
    prompted = [row for row in rows if not row.is_opening]
    replies = [row for row in prompted if row.filler_row is None]
    sizes = sorted({reply.batch_size for reply in replies})
    whole = [reply for reply in replies if reply.batch_size == sizes[-1]]
    baseline = by_place(context.baseline)
    expectations = measured.header.gate["expectations"]
    result = CheckResult(name, f"{len(whole)} prompts at {named('batch size', sizes)}", {"batch_sizes": sizes})
    if broken := sorted({r.batch_size for r in rows if not _is_finite(r)}):
        result.findings.append(Finding(f"NaN or infinite logprobs at {named('batch size', broken)}.", Cause.NON_FINITE))
    else:
        if came_as_text(measured):
            sees_a_change = judge_as_text(result, measured, context)
        else:
            sees_a_change = judge_logprobs(result, rows, measured.header.gate.get("max_mean_kl"), context)
        expects = any(_is_binding(reply, baseline, expectations, context) for reply in whole)
        result.could_fail = sees_a_change or expects or not context.allow_garbled
    judge_garbling(result, rows, baseline, context)
    _judge_expectations(
        result, [row for row in prompted if row.batch_size == sizes[-1]], baseline, expectations, context
    )
    _show(result, replies, baseline)
    if replies[0].prefill is None:
        result.notes.append("Decoding is not compared with prefill, which this engine cannot score.")
    return result


def _is_finite(reply: Reply) -> bool:
    return all(is_finite(path).all() for path in (reply.decode, reply.prefill) if path is not None)


def _judge_expectations(
    result: CheckResult, whole: list[Reply], baseline: Replies, expectations: dict[str, Any], context: JudgeContext
) -> None:
    reported: set[str] = set()
    for reply in whole:
        if (
            reply.id in reported
            or reply.id not in expectations
            or not (missing := _unmet(reply.text, expectations[reply.id]))
        ):
            continue
        reported.add(reply.id)
        row = "" if reply.filler_row is None else f" in row {reply.filler_row} of its batch"
        message = f"The reply to '{reply.id}'{row} {missing}: {reply.text!r}."
        if _is_binding(reply, baseline, expectations, context):
            result.findings.append(Finding(message, Cause.EXPECTATION_NOT_MET))
        elif not baseline:
            result.notes.append(message)


def _is_binding(reply: Reply, baseline: Replies, expectations: dict[str, Any], context: JudgeContext) -> bool:
    """A user's expectation always holds. A built-in one holds for a model that is known, or presumed, to meet it."""
    expectation = expectations.get(reply.id)
    if not expectation:
        return False
    if not expectation["builtin"]:
        return True
    if earlier := baseline.get(reply.place):
        return not _unmet(earlier.text, expectation)
    return not (context.recording or context.allow_garbled)


def _unmet(text: str, expectation: dict[str, Any]) -> str | None:
    if expectation["contains"] and expectation["contains"] not in text:
        return f"does not contain {expectation['contains']!r}"
    if expectation["regex"] and not _matches(expectation["regex"], text):
        return f"does not match /{expectation['regex']}/"
    return None


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(pattern, text, timeout=SECONDS_FOR_A_REGEX))
    except (TimeoutError, regex.error) as error:
        raise UsageError(f"The golden regex /{pattern}/ cannot be used ({error}). Write a simpler one.") from error


def _show(result: CheckResult, replies: list[Reply], baseline: Replies) -> None:
    """For each prompt, the first reply that diverges from its counterpart."""
    whole: dict[str, Reply] = {}
    shown: dict[str, SideBySide] = {}
    for reply in replies:
        largest = whole.setdefault(reply.id, reply)
        other = baseline.get(reply.place, largest)
        if reply.id not in shown and (token := diverges_at(other, reply)) is not None:
            place = f"{'near' if reply.written else 'at'} token {token}"
            title = f"{reply.title}: diverges {place}"
            labels = (
                ("baseline", "candidate") if baseline else (f"batch {other.batch_size}", f"batch {reply.batch_size}")
            )
            shown[reply.id] = SideBySide(title, reply.prompt, reply.text, other.text, labels)
    if baseline:
        result.metrics["parted"] = len(shown)
        if not replies[0].written:  # or the summary has the count already
            result.summary += f"; {len(shown)} diverge from the baseline" if shown else "; same text"
    else:
        shown = {id: SideBySide(id, reply.prompt, reply.text, None) for id, reply in whole.items()} | shown
    already = {(pair.prompt, pair.text) for pair in result.texts}
    result.texts += [pair for pair in shown.values() if (pair.prompt, pair.text) not in already]
