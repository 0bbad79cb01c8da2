"""Judging a task's replies apart from their score: empty, cut off, garbled, or of another length."""

from typing import Any

import numpy as np

from moecheck.causes import Cause
from moecheck.checks.collapses import judge_collapses
from moecheck.checks.garble import LOOPS, is_broad, is_soup, is_stuck
from moecheck.checks.protocol import JudgeContext
from moecheck.compare import paired
from moecheck.compare.verdict import CheckResult, Finding, SideBySide
from moecheck.store.snapshot import Measurement

Record = dict[str, Any]
Pair = tuple[Record, Record]  # baseline, candidate

REPLY_FAULTS = {
    "empty": ("empty", Cause.REPLIES_EMPTY),
    "cut_off": ("cut off", Cause.REPLIES_CUT_OFF),
    "garbled": ("garbled", Cause.REPLIES_GARBLED),
}
MIN_LENGTH_CHANGE = 0.1
FEW = 4  # replies, which can all be loops by chance
MAX_REPLIES_SHOWN = 2


def judge_each_reply(result: CheckResult, measured: Measurement, context: JudgeContext) -> None:
    """Of every finished item, whether or not the baseline has it."""
    settings, is_samples = measured.header.protocol.settings, measured.header.about.get("samples")
    # Sampling can lead a healthy model into soup, and lm-eval's samples may have been sampled.
    is_greedy = not (is_samples or settings.get("sampling") or settings.get("repeats"))
    earlier = {record["id"]: record for record in context.baseline.records} if context.baseline else {}
    excused = {id for id, record in earlier.items() if _collapsed_reply(record, is_greedy)}
    collapsed = [
        SideBySide(f"item {record['id']}", "", text, earlier.get(record["id"], {}).get("reply"))
        for record in measured.records
        if record["id"] not in excused and (text := _collapsed_reply(record, is_greedy))
    ]
    # `diff` has no --allow-garbled, so there the baseline must tell whether the model writes so.
    is_allowed = context.allow_garbled or bool(is_samples and excused)
    judge_collapses(result, collapsed, is_allowed, Cause.REPLIES_GARBLED if context.baseline else Cause.GARBLED)


def _collapsed_reply(record: Record, is_greedy: bool) -> str | None:
    reply, reasons = record.get("reply", ""), record.get("garbled")
    if reasons and "reply" in record and is_greedy and is_soup(reply, reasons):
        return reply
    if "stuck" in record:
        return record["stuck"]
    # An older snapshot. Its prompt is gone, but its reasons were found with it.
    if reasons and is_stuck(reply, is_cut_off=bool(record.get("cut_off"))):
        return reply
    return None


def judge_replies(result: CheckResult, pairs: list[Pair], budget: paired.Budget) -> None:
    pairs = list(map(_garbled_alike, pairs))
    for key, (adjective, cause) in REPLY_FAULTS.items():
        if all(key in record for pair in pairs for record in pair):
            before, after = (
                np.array([bool(record[key]) for record in side], float) for side in zip(*pairs, strict=True)
            )
            result.metrics[key] = {"baseline": int(before.sum()), "candidate": int(after.sum())}
            result.could_fail |= paired.p_value(1 - before) <= budget.each_reply_test
            if (p := paired.p_value(after - before)) <= budget.each_reply_test:
                counts = f"{after.sum():.0f} of {len(pairs)} replies are {adjective}, against {before.sum():.0f}"
                result.findings.append(Finding(f"{counts} in the baseline: {_chance(p, budget)}.", cause))
                show(result, [pair for pair in pairs if pair[1][key] and not pair[0][key]])
            elif after.sum() > before.sum():
                result.notes.append(
                    f"{adjective.capitalize()} replies: {after.sum():.0f}, against {before.sum():.0f}; within chance."
                )
    for unit in ("tokens", "characters"):
        if all(unit in record for pair in pairs for record in pair):
            _judge_length(result, pairs, budget, unit)


def _garbled_alike(pair: Pair) -> Pair:
    """An earlier release's rules may have judged the baseline's reply, and the same text is no new garbling."""
    old, new = pair
    if "garbled" in old and "garbled" in new and "reply" in old and old["reply"] == new.get("reply"):
        return old | {"garbled": new["garbled"]}, new
    return pair


def _judge_length(result: CheckResult, pairs: list[Pair], budget: paired.Budget, unit: str) -> None:
    before, after = (np.array([record[unit] for record in side], float) for side in zip(*pairs, strict=True))
    growth = np.log(after + 1) - np.log(before + 1)
    result.metrics[f"mean_{unit}"] = {"baseline": float(before.mean()), "candidate": float(after.mean())}
    p = paired.two_sided_p_value(growth)
    if p <= budget.each_reply_test and abs(growth.mean()) >= MIN_LENGTH_CHANGE:
        lengths = f"Replies have {after.mean():.0f} {unit} on average, against {before.mean():.0f} in the baseline"
        result.findings.append(Finding(f"{lengths}: {_chance(p, budget)}.", Cause.REPLY_LENGTH_CHANGED))


def _chance(p: float, budget: paired.Budget) -> str:
    return f"p = {p:.2g}, limit {budget.each_reply_test:.2g}"


def judge_garbling(result: CheckResult, records: list[Record], allowed: bool) -> None:
    """With no baseline, or too few items to compare with it."""
    garbled = [record for record in records if record.get("empty") or record.get("garbled")]
    # Half of a healthy small model's summaries can be loops, and a budget that cuts reasoning leaves an empty answer.
    broken = [r for r in garbled if (r["empty"] and not r.get("cut_off")) or set(r["garbled"]) - LOOPS]
    result.metrics.setdefault("garbled", {"candidate": len(garbled)})
    message = f"{len(garbled)} of {len(records)} replies are empty or garbled."
    is_widespread = is_broad(len(broken), len(records)) or FEW < len(garbled) == len(records)
    has_failed = any(finding.cause == Cause.GARBLED for finding in result.findings)
    if is_widespread and not allowed and not has_failed:
        result.findings.append(Finding(message, Cause.GARBLED))
        result.texts += [
            SideBySide(f"item {r['id']}", "", r["reply"], None) for r in (broken or garbled)[:MAX_REPLIES_SHOWN]
        ]
    elif garbled:
        result.notes.append(message)


def show(result: CheckResult, pairs: list[Pair]) -> None:
    shown = [pair for pair in pairs[:MAX_REPLIES_SHOWN] if "reply" in pair[0] and "reply" in pair[1]]
    result.texts = result.texts or [
        SideBySide(f"item {new['id']}", "", new["reply"], old["reply"]) for old, new in shown
    ]
