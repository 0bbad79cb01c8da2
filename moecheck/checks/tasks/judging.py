"""Judging a task: its scores, against the baseline's or a published one, and its replies."""

from dataclasses import replace
from typing import Any

from moecheck.causes import Cause
from moecheck.checks.protocol import JudgeContext
from moecheck.checks.tasks.against_baseline import judge_scores, require_all_judged
from moecheck.checks.tasks.comparison import scores_of
from moecheck.checks.tasks.conclusion import HIGHEST_PASSING, LOWEST_PASSING, Demands, GatedScore, conclude, leave_open
from moecheck.checks.tasks.expectation import against_expected, judge_expected
from moecheck.checks.tasks.gated_metrics import Directions, gated_directions, score_keys, short_name, unknown_direction
from moecheck.checks.tasks.likelihood import judge_likelihood, note_if_not_rescored
from moecheck.checks.tasks.replies import Pair, judge_each_reply, judge_garbling, judge_replies
from moecheck.compare import paired
from moecheck.compare.verdict import CheckResult, Finding, Table
from moecheck.errors import UsageError
from moecheck.store.snapshot import Measurement


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    finished = measured
    measured = replace(measured, records=measured.records[: measured.header.about.get("in_order")])
    records, header = measured.records, measured.header
    if records:
        result = CheckResult(name, f"{header.about['label']}: no score yet", {"items": len(records)})
    else:
        result = CheckResult(name, "the first item has not finished", otherwise="error")
    judge_each_reply(result, finished, context)
    judge_likelihood(result, finished.records, context)
    if not records:
        return result
    if broken := [record["id"] for record in records if not record.get("finite", True)]:
        message = f"NaN or infinite logits in {len(broken)} items, first in {broken[0]}."
        result.findings.append(Finding(message, Cause.NON_FINITE))

    # The budget is split among the metrics that were planned, so that it is the same at every look.
    planned = gated_directions(measured)
    budget = paired.Budget(context.alpha, metrics=len(planned))
    scored = score_keys(measured)
    gated = {key: direction for key, direction in planned.items() if key in scored}
    if not gated:
        if header.complete and not result.findings:
            raise UsageError(f"No item of {name} has a score for {', '.join(planned)}. Name another metric.")
        return result
    _state_scores(result, measured, gated)

    pairs = _pairs(measured, context.baseline) if context.baseline else []
    compared: list[GatedScore] = []
    if context.baseline and pairs:
        compared = _judge_paired(result, pairs, measured, gated, budget, context)
        _note_other_items(result, pairs, measured, context.baseline)
        _require_baselines_metrics(result, pairs, measured, context.baseline)
    elif header.complete:
        compared = _judge_alone(result, measured, gated, context)
    if (header.complete or result.findings) and not context.recording:
        _conclude(result, measured, compared, context)
    note_if_not_rescored(result, finished, context.baseline)
    unscored = [*header.about.get("unscored", []), *(key for key in planned if key not in gated)]
    if unscored and header.complete:
        result.notes.append(f"Not gated, since single items have no score for them: {', '.join(unscored)}.")
    _tabulate(result, measured, pairs)
    return result


def _pairs(measured: Measurement, baseline: Measurement) -> list[Pair]:
    earlier = {record["id"]: record for record in baseline.records}
    return [(earlier[record["id"]], record) for record in measured.records if record["id"] in earlier]


def _state_scores(result: CheckResult, measured: Measurement, gated: Directions) -> None:
    """The figures at the top of `metrics` are those of the first gated metric."""
    result.metrics["gated"] = {}
    for key, higher_is_better in gated.items():
        scores = scores_of(measured.records, key)
        score = float(scores.mean()) if len(scores) else float("nan")
        result.metrics["gated"][key] = {"higher_is_better": higher_is_better, "score": score}
    first = next(iter(gated))
    result.metrics |= {"metric": first, "score": result.metrics["gated"][first]["score"]}
    result.summary = _headline(result, measured, first)


def _headline(result: CheckResult, measured: Measurement, key: str) -> str:
    gated = result.metrics["gated"]
    score = f"{short_name(key, gated)} {gated[key]['score']:.4f}"
    return f"{measured.header.about['label']}: {score} on {len(measured.records)} items"


def _judge_paired(
    result: CheckResult,
    pairs: list[Pair],
    measured: Measurement,
    gated: Directions,
    budget: paired.Budget,
    context: JudgeContext,
) -> list[GatedScore]:
    if all(direction is None for direction in gated.values()):
        raise unknown_direction(result.name, result.metrics["metric"])
    if comparisons := judge_scores(result, pairs, measured.header, gated, budget):
        lead = comparisons[0]
        change, (low, high) = lead.figures["difference"], lead.figures["interval"]
        result.summary = _headline(result, measured, lead.key)
        result.summary += f"; {change:+.4f} against the baseline (95% interval {low:+.4f} to {high:+.4f})"
        if result.metrics["underpowered"]:
            result.summary += "; underpowered"
    if measured.header.complete:
        score_could_fall = result.could_fail
        judge_replies(result, pairs, budget)
        if measured.header.about.get("samples"):  # whoever compares lm-eval's samples asks about the score alone
            result.could_fail = score_could_fall or bool(result.findings)
        elif not result.could_fail:  # too few items for any paired test
            result.could_fail = _judge_collapse(result, measured, context)
        if not result.findings:
            require_all_judged(result.name, pairs, gated, budget)
    return [each.gated_score for each in comparisons]


def _conclude(result: CheckResult, measured: Measurement, compared: list[GatedScore], context: JudgeContext) -> None:
    gate = measured.header.gate
    demands = Demands(gate["allowed_drop"], gate.get("rule_out"), context.tasks_alone)
    if compared:
        conclude(result, compared, demands)
    elif demands.rule_out and result.status in ("pass", "skipped"):
        leave_open(result, "with no baseline and no `expect`, no drop can be ruled out", result.metrics["metric"], None)


def _require_baselines_metrics(
    result: CheckResult, pairs: list[Pair], measured: Measurement, baseline: Measurement
) -> None:
    """A fall in a metric that the baseline gates would not show, if the run has no score for it at all."""
    earlier, scored = [pair[0] for pair in pairs], score_keys(measured)
    lost = [key for key in gated_directions(baseline) if key not in scored and len(scores_of(earlier, key))]
    if lost and measured.header.complete:
        result.otherwise = "error"
        result.summary = (
            f"This run has no score for {', '.join(lost)}, though the baseline gates it. Restore the task's metrics, "
            f"or record the baseline again with `moecheck record --force`. Measured: {result.summary}"
        )


def _note_other_items(result: CheckResult, pairs: list[Pair], measured: Measurement, baseline: Measurement) -> None:
    if len(pairs) < len(measured.records):
        result.notes.append(f"Only the {len(pairs)} items that the baseline has too are compared.")
    if measured.header.complete and len(pairs) < len(baseline.records):
        result.notes.append(f"Only {len(pairs)} of the baseline's {len(baseline.records)} items are compared.")


def _judge_alone(
    result: CheckResult, measured: Measurement, gated: Directions, context: JudgeContext
) -> list[GatedScore]:
    records, gate = measured.records, measured.header.gate
    has_replies = "reply" in records[0]
    compared = []
    if gate["expect"]:
        could_fail = _judge_first_metric(result, measured, gated, context.alpha)
        key = gate["metric"]
        if len(scores := scores_of(records, key)):
            compared.append(against_expected(key, scores, bool(gated[key]), gate, context.alpha))
        judge_garbling(result, records, context.allow_garbled)
    else:
        could_fail = _judge_collapse(result, measured, context)
    if not (gate["expect"] or context.recording):
        result.notes.append("The score is not gated: there is no baseline, and the recipe has no `expect`.")
        result.otherwise = "pass" if has_replies else "skipped"
    result.could_fail = could_fail or bool(result.findings)
    return compared


def _judge_collapse(result: CheckResult, measured: Measurement, context: JudgeContext) -> bool:
    """What is left where the score cannot be judged. Returns whether it could have failed."""
    records = measured.records
    judge_garbling(result, records, context.allow_garbled)
    if not context.allow_garbled:
        return "reply" in records[0]
    if context.recording:
        return True
    if "finite" in records[0]:  # whoever allows garbling has asked for no more than this
        result.notes.append("Garbling is allowed, so only NaN could have failed this task.")
    return "finite" in records[0]


def _judge_first_metric(result: CheckResult, measured: Measurement, gated: Directions, alpha: float) -> bool:
    """`expect` is one figure, so it is for one metric. Returns whether that could have failed."""
    key = measured.header.gate["metric"]
    scores, higher_is_better = scores_of(measured.records, key), gated.get(key)
    if not len(scores):
        if result.findings:
            return True
        raise UsageError(f"No item of {result.name} has a score for {key}, which `expect` is for. Name another metric.")
    if higher_is_better is None:
        raise unknown_direction(result.name, key)
    name = short_name(key, gated)
    if len(gated) > 1:
        result.notes.append(f"`expect` gates {name} alone. If it is another metric's figure, name that under `metric`.")
    return judge_expected(result, name, scores, higher_is_better, measured.header.gate, alpha)


def _tabulate(result: CheckResult, measured: Measurement, pairs: list[Pair]) -> None:
    columns = ["Tasks", "Filter", "n-shot", "Metric", "Value", "Stderr"]
    if pairs:
        columns += ["Baseline", "Passing"]
    shots = measured.header.protocol.settings.get("shots", "")
    rows: list[list[str]] = []
    result.metrics["scores"] = {}
    for key in sorted(score_keys(measured)):
        scores = scores_of(measured.records, key)
        if not len(scores):
            continue
        value, stderr = float(scores.mean()), paired.standard_error(scores)
        result.metrics["scores"][key] = {"value": value, "stderr": stderr}
        metric, _, filter_name = key.partition(",")
        label = "" if rows else measured.header.about["label"]
        row = [label, filter_name, str(shots), metric, f"{value:.4f}", f"± {stderr:.4f}"]
        if pairs:
            earlier = scores_of([pair[0] for pair in pairs], key)
            row.append(f"{earlier.mean():.4f}" if len(earlier) else "")
            row.append(_passing(result.metrics["gated"].get(key, {})))
        rows.append(row)
    result.tables.append(Table("", columns, rows))


def _passing(figures: dict[str, Any]) -> str:
    if (lowest := figures.get(LOWEST_PASSING)) is not None:
        return f"≥ {lowest:.4f}"
    if (highest := figures.get(HIGHEST_PASSING)) is not None:
        return f"≤ {highest:.4f}"
    return ""
