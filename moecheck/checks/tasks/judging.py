"""Judging a task's score, item by item."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from moecheck.checks.protocol import JudgeContext
from moecheck.checks.tasks.replies import Pair, Record, judge_garbling, judge_replies, show
from moecheck.compare import paired
from moecheck.compare.verdict import CheckResult, Finding, Table
from moecheck.errors import UsageError
from moecheck.store.snapshot import Measurement

FLIPS_LISTED = 20


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    measured = replace(measured, records=measured.records[: measured.header.about.get("in_order")])
    records, gate = measured.records, measured.header.gate
    if not records:
        return CheckResult(name, "the first item has not finished", otherwise="error")
    metric = gate["metric"]
    scores = _scores(records, metric)
    summary = f"{measured.header.about['label']}: {_short(metric)} {scores.mean():.4f} on {len(records)} items"
    result = CheckResult(name, summary, {"items": len(records), "metric": metric, "score": float(scores.mean())})
    budget = paired.Budget(context.alpha)
    if broken := [record["id"] for record in records if not record.get("finite", True)]:
        result.findings.append(
            Finding(f"NaN or infinite logits in {len(broken)} items, first in {broken[0]}.", "non-finite")
        )
    pairs = _pairs(measured, context.baseline) if context.baseline else []
    if pairs:
        _judge_score(result, pairs, measured, budget)
        if measured.header.complete:
            judge_replies(result, pairs, budget)
    elif measured.header.complete:
        _judge_alone(result, measured, context)
    _tabulate(result, measured, pairs)
    return result


def _pairs(measured: Measurement, baseline: Measurement) -> list[Pair]:
    earlier = {record["id"]: record for record in baseline.records}
    return [(earlier[record["id"]], record) for record in measured.records if record["id"] in earlier]


def _judge_score(result: CheckResult, pairs: list[Pair], measured: Measurement, budget: paired.Budget) -> None:
    gate = measured.header.gate
    before, after = (_scores(list(side), gate["metric"]) for side in zip(*pairs, strict=True))
    sign, allowed = 1 if gate["higher_is_better"] else -1, gate["allowed_drop"]
    losses, both = sign * (before - after), np.concatenate([before, after])
    binary = bool(np.isin(both, (0, 1)).all())
    low, high = sorted(0.0 - sign * end for end in paired.interval(losses, binary))
    p, change = paired.p_value(losses, allowed), float((after - before).mean())
    result.metrics |= {
        "baseline_score": float(before.mean()),
        "difference": change,
        "interval": [low, high],
        "p_value": p,
    }
    result.summary += f"; {change:+.4f} against the baseline (95% interval {low:+.4f} to {high:+.4f})"
    if len(pairs) < len(measured.records):
        result.notes.append(f"Only the {len(pairs)} items that the baseline has too are compared.")

    fall = f"{_short(gate['metric'])} went from {before.mean():.4f} to {after.mean():.4f}"
    fall += f", beyond the allowed drop of {allowed:g}" if allowed else ""
    is_bounded = both.min() >= 0 and both.max() <= 1
    if is_bounded and (count := paired.first_certain_loss(losses, allowed, budget.early)):
        result.findings.append(Finding(f"{fall}: certain after {count} items.", "score fell"))
    elif measured.header.complete and p <= budget.final:
        result.findings.append(Finding(f"{fall}: p = {p:.2g}, limit {budget.final:.2g}.", "score fell"))
    _describe_flips(result, pairs, losses)
    _describe_power(result, losses, allowed, budget, binary, score=float(before.mean()))


def _describe_flips(result: CheckResult, pairs: list[Pair], losses: np.ndarray) -> None:
    for name, changed in (("lost", losses > 0), ("gained", losses < 0)):
        ids = [pairs[index][1]["id"] for index in np.flatnonzero(changed)]
        result.metrics[name] = ids
        if ids:
            listed = ", ".join(ids[:FLIPS_LISTED]) + ", ..." * (len(ids) > FLIPS_LISTED)
            result.notes.append(f"Items {name} ({len(ids)}): {listed}")
    if result.findings:
        show(result, [pairs[index] for index in np.argsort(-losses, kind="stable")])


def _describe_power(
    result: CheckResult, losses: np.ndarray, allowed: float, budget: paired.Budget, binary: bool, score: float
) -> None:
    visible = allowed + paired.smallest_visible_drop(losses, budget.final, binary)
    fewest = paired.fewest_losses(budget.final)
    underpowered = len(losses) * (score if binary else 1) < fewest
    result.metrics |= {"smallest_visible_drop": visible, "underpowered": underpowered}
    if underpowered:
        result.summary += "; underpowered"
        result.notes.append(f"Underpowered: it takes {fewest} lost items to fail, and there are fewer to lose.")
    elif visible > allowed:
        result.notes.append(f"The smallest drop that {len(losses)} items would show, 4 times in 5, is {visible:.4f}.")
    else:
        result.notes.append(f"The smallest drop that would show is any on {fewest} or more of the {len(losses)} items.")


def _judge_alone(result: CheckResult, measured: Measurement, context: JudgeContext) -> None:
    records, gate = measured.records, measured.header.gate
    judge_garbling(result, records, context.allow_garbled)
    if gate["expect"]:
        _judge_expected(result, _scores(records, gate["metric"]), gate, context.alpha)
    elif not context.recording:
        result.notes.append("The score is not gated: there is no baseline, and the recipe has no `expect`.")
        result.otherwise = "pass" if "reply" in records[0] else "skipped"


def _judge_expected(result: CheckResult, scores: np.ndarray, gate: dict[str, Any], alpha: float) -> None:
    expected, stated_error = gate["expect"]["score"], gate["expect"]["stderr"]
    # For right or wrong, the spread follows from the expected score; the sample's own is zero if all are wrong.
    is_binary = np.isin(scores, (0, 1)).all() and expected <= 1
    own_error = math.sqrt(expected * (1 - expected) / len(scores)) if is_binary else _stderr(scores)
    shortfall = (expected - scores.mean()) * (1 if gate["higher_is_better"] else -1) - gate["allowed_drop"]
    shortfall -= 0.5 / len(scores) if is_binary else 0  # continuity correction
    p = float(ndtr(-shortfall / max(math.hypot(own_error, stated_error), 1e-12)))
    result.metrics |= {"expected": expected, "p_value": p}
    result.summary += f"; expected {expected:.4f} ± {stated_error:.4f}"
    if p <= alpha:
        message = (
            f"The score of {scores.mean():.4f} is short of the expected {expected:.4f}: p = {p:.2g}, limit {alpha:.2g}."
        )
        result.findings.append(Finding(message, "below expected score"))


def _tabulate(result: CheckResult, measured: Measurement, pairs: list[Pair]) -> None:
    columns = ["Tasks", "Filter", "n-shot", "Metric", "Value", "Stderr", *["Baseline"] * bool(pairs)]
    shots = measured.header.protocol.settings.get("shots", "")
    rows: list[list[str]] = []
    result.metrics["scores"] = {}
    for key in sorted(measured.records[0]["scores"]):
        if not all(key in record["scores"] for record in measured.records):
            continue
        scores = _scores(measured.records, key)
        result.metrics["scores"][key] = {"value": float(scores.mean()), "stderr": _stderr(scores)}
        metric, _, filter_name = key.partition(",")
        figures = [f"{scores.mean():.4f}", f"± {_stderr(scores):.4f}"]
        figures += [f"{np.mean([pair[0]['scores'].get(key, np.nan) for pair in pairs]):.4f}"] if pairs else []
        rows.append(["" if rows else measured.header.about["label"], filter_name, str(shots), metric, *figures])
    result.tables.append(Table("", columns, rows))


def _scores(records: list[Record], metric: str) -> np.ndarray:
    scores = np.array([record["scores"].get(metric, np.nan) for record in records], dtype=float)
    if np.isnan(scores).any():
        raise UsageError(
            f"Item {records[int(np.isnan(scores).argmax())]['id']} has no score for {metric}. Choose another metric."
        )
    return scores


def _stderr(scores: np.ndarray) -> float:
    return float(scores.std(ddof=1) / math.sqrt(len(scores))) if len(scores) > 1 else 0.0


def _short(metric: str) -> str:
    name, _, filter_name = metric.partition(",")
    return name if filter_name == "none" else filter_name
