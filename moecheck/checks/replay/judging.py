"""Judging the probes' logprobs, and their layers where the engine shows them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from moecheck.causes import Cause
from moecheck.checks.probes import TOP_K
from moecheck.checks.protocol import LONG_PROBE, JudgeContext
from moecheck.checks.replay import long_probe
from moecheck.checks.replay.scores import (
    GATE,
    SHORT_CONTEXT,
    Comparison,
    layer_trace,
    logprobs_of,
    probe_ids,
    shared_part,
)
from moecheck.compare import departure
from moecheck.compare.divergence import far_off_allowed, is_finite, list_mass
from moecheck.compare.gating import Limits
from moecheck.compare.limits import DITHERED, Limit, with_unit
from moecheck.compare.verdict import CheckResult, Finding, Table
from moecheck.engines.protocol import Logprobs
from moecheck.store.snapshot import Measurement

# Two kernels of one quality are not equally far from a reference on a few hundred tokens, least of all in the tail.
REFERENCE_SLACK = {
    "median_kl": 1.25,
    "trimmed_kl": 1.5,
    "probe_kl": 2,
    "tail_kl": 3,
    "top_changed": 2,
    "chosen_shift": 1.5,
}
REPORTED = (*GATE.statistics, "mean_kl", "p99_kl", "max_kl", "chosen_shift")
WORST_SHOWN, CONTEXT_TOKENS = 3, 8
SAME_STACK = (
    "The baseline has the same engine, version, backend, device and ranks, and most such runs repeat bit for bit. "
    "So something has changed: a flag, a library or a kernel, or only how a server batched the probes."
)


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    ids = probe_ids(measured)
    logprobs = logprobs_of(measured, ids)
    result = CheckResult(name, "", {"tokens": len(logprobs), **_coverage(measured, ids)})
    if broken := int((~is_finite(logprobs)).sum()):
        result.summary = f"NaN or infinite logprobs at {broken} of {len(logprobs)} tokens"
        result.findings.append(Finding(f"{result.summary}.", Cause.NON_FINITE, _first_non_finite_layer(measured, ids)))
        return result
    result.metrics["perplexity"] = _perplexity(logprobs)
    if context.baseline is None:
        result.summary = f"{len(logprobs)} tokens are finite, perplexity {result.metrics['perplexity']:.3g}"
        if not context.recording:
            result.summary, result.otherwise = f"no baseline to compare with; {result.summary}", "skipped"
    else:
        _compare(result, measured, context.baseline, context)
        _account_for_long_probe(result, measured, context.baseline, context.reference)
    if measured.header.repeats:
        result.notes.append("Here the baseline is this run's own replay, from before the load.")
    if (share := result.metrics.get("expert_coverage")) is not None:
        result.notes.append(f"The probes reached {share:.1%} of all (layer, expert) pairs.")
    return result


def _compare(result: CheckResult, measured: Measurement, baseline: Measurement, context: JudgeContext) -> None:
    other, other_name = (context.reference, "reference") if context.reference else (baseline, "baseline")
    measured = shared_part(measured, baseline, other)
    comparison = Comparison(other, measured, baseline.header.noise)
    limits = _limits(measured, baseline, context)
    result.metrics |= _metrics(comparison, limits)
    if excesses := GATE.excesses(result.metrics, limits):
        result.findings.append(_changed(excesses, comparison, limits, measured))
    _judge_layers(result, measured, baseline, context)

    result.summary = _summary(result, other_name)
    if not result.findings:
        result.notes += _claims(comparison, limits, baseline, context)
    if warning := GATE.blindness(result.metrics["list_mass"]):
        result.notes.append(warning)
    result.metrics["worst_tokens"] = worst = _worst_tokens(comparison, measured, other)
    if result.metrics["max_kl"] > 1e-3:
        rows = [
            [w["probe"], repr(w["context"]), repr(w["baseline"]), repr(w["candidate"]), f"{w['kl']:.2g}"] for w in worst
        ]
        columns = ["probe", "after", other_name, "candidate", f"top-{TOP_K} KL in nats"]
        result.tables.append(Table("Worst tokens", columns, rows))


def _account_for_long_probe(
    result: CheckResult, measured: Measurement, baseline: Measurement, reference: Measurement | None
) -> None:
    """Says whether it was compared. A run that was due to score it and could not is no pass."""
    sides = {"this run": measured, "the baseline": baseline, "the reference": reference}
    lacking = [name for name, side in sides.items() if side and LONG_PROBE not in probe_ids(side)]
    if not lacking:
        result.notes.append(f"The long probe compared {_long_positions(measured)}.")
    elif LONG_PROBE in probe_ids(measured) + probe_ids(baseline):
        result.notes.append(f"The long probe, past position 4,096, was not compared: {lacking[0]} lacks it.")

    context_length = measured.header.about.get(SHORT_CONTEXT)
    if context_length and LONG_PROBE in probe_ids(baseline) and not result.findings:
        result.otherwise = "error"
        result.summary = (
            f"the baseline's long probe of {long_probe.LENGTH:,} tokens does not fit in this run's context of "
            f"{context_length:,}. Lengthen the context, or record a baseline with this one. "
            f"The other probes: {result.summary}"
        )


def _long_positions(measured: Measurement) -> str:
    record = next(record for record in measured.records if record["id"] == LONG_PROBE)
    start = record.get("start", 0)
    return f"positions {start:,} to {start + len(record['likeliest']) - 1:,}"


def _limits(measured: Measurement, baseline: Measurement, context: JudgeContext) -> Limits:
    noise, budget = baseline.header.noise, measured.header.gate.get("max_mean_kl")
    if context.reference and context.reference_gap:
        found = Comparison(context.reference, shared_part(baseline, context.reference), noise).distance()
        limits = GATE.from_reference(found, REFERENCE_SLACK, GATE.within("float32", {}), context.reference_gap)
    elif context.gap:
        return GATE.across(context.gap, noise, budget)
    else:
        limits = GATE.within(context.dtype, noise)
    # Here the budget can only tighten: it is an allowance for a format's loss, not for a kernel's.
    if budget:
        limits["mean_kl"] = Limit(budget, "the recipe's budget")
    return limits


def _metrics(comparison: Comparison, limits: Limits) -> dict[str, Any]:
    expected, candidate, found = comparison.baseline, comparison.candidate, comparison.distance()
    return {
        **{name: found[name] for name in REPORTED},
        "tokens": len(candidate),
        "identical": comparison.is_identical(),
        "top_token_agreement": float((expected.top_ids[:, 0] == candidate.top_ids[:, 0]).mean()),
        "perplexity_ratio": float(np.exp(min(expected.chosen.mean() - candidate.chosen.mean(), 80))),
        "list_mass": list_mass(expected),
        "limits": {name: vars(limit) for name, limit in limits.items()},
    }


def _changed(excesses: dict[str, str], comparison: Comparison, limits: Limits, measured: Measurement) -> Finding:
    """If the typical token is within its limit, say which ones are not."""
    message = f"The distributions changed: {'; '.join(excesses.values())}."
    if "median_kl" in excesses:
        return Finding(message)
    if "probe_kl" in excesses:
        wrong = [id for id, median in comparison.probe_medians().items() if median > limits["probe_kl"].value]
        if wrong == [LONG_PROBE]:
            message += (
                f" Only the long probe is off, at {_long_positions(measured)}: "
                "look at the rope, the KV cache, and attention or kernels on long prompts."
            )
        else:
            message += (
                f" Only some probes are off as a whole, as with a fault in calls of one size: {', '.join(wrong)}."
            )
    elif "tail_kl" in excesses:
        kl = comparison.kl[comparison.is_steady]
        far_off = int((kl > limits["tail_kl"].value).sum())
        message += f" {far_off} of {len(kl)} tokens are that far off, and near-ties explain {far_off_allowed(len(kl))}."
    return Finding(message)


def _summary(result: CheckResult, other_name: str) -> str:
    metrics = result.metrics
    if metrics["identical"]:
        return f"identical to the {other_name}, bit for bit; {metrics['tokens']} tokens"
    how = "" if result.findings else " within rounding's limits"
    return (
        f"differs from the {other_name}{how}: median top-{TOP_K} KL {metrics['median_kl']:.2g} nats; "
        f"same top token {metrics['top_token_agreement']:.1%}; perplexity x{metrics['perplexity_ratio']:.4g}; "
        f"{metrics['tokens']} tokens"
    )


def _claims(comparison: Comparison, limits: Limits, baseline: Measurement, context: JudgeContext) -> list[str]:
    """What a pass means."""
    if comparison.is_identical():
        return ["Any change in these logprobs would have shown."]
    notes = [SAME_STACK] if context.same_stack and not context.reference else []
    if "median_kl" in limits:  # a recipe's large budget leaves it out
        notes.append(_smallest_fault(limits, int(comparison.is_steady.sum())))
    notes.append(f"Limits: {GATE.describe(limits)}.")
    is_by_default = DITHERED not in baseline.header.noise and context.dtype != "float32"
    if is_by_default and not (context.gap or context.reference):
        notes.append("The baseline lacks this model's response to rounding, so the limits are not fitted to it.")
    return notes


def _smallest_fault(limits: Limits, tokens: int) -> str:
    median, probe, tail = (with_unit(name, limits[name].value) for name in ("median_kl", "probe_kl", "tail_kl"))
    return (
        f"A fault would have failed if it gave half of all tokens a KL of {median}, half of one probe's {probe}, or "
        f"{far_off_allowed(tokens) + 1} of {tokens} tokens {tail}. A smaller one, as one dead expert often is, "
        "is for the audit."
    )


def _judge_layers(result: CheckResult, measured: Measurement, baseline: Measurement, context: JudgeContext) -> None:
    before, after = (layer_trace(side, probe_ids(measured)) for side in (baseline, measured))
    if before is None or after is None:
        return
    gap = context.gap
    if context.reference or (gap and gap.weights):
        result.notes.append("The layers' outputs and routing are not compared, since every layer rounds differently.")
        return
    dtype = gap.arithmetic if gap else context.dtype
    limits = departure.LayerLimits(dtype, baseline.header.noise.get("layers"), across_precisions=gap is not None)
    layers = measured.header.about["layers"]
    if finding := departure.judge_layers(before, after, limits, layers, has_failed=bool(result.findings)):
        result.findings.insert(0, finding)


def _worst_tokens(comparison: Comparison, measured: Measurement, baseline: Measurement) -> list[dict[str, Any]]:
    before, after = ({record["id"]: record for record in side.records} for side in (baseline, measured))
    worst = []
    for index in np.argsort(-comparison.kl, kind="stable")[:WORST_SHOWN]:
        id, position = comparison.places[index]
        context = "".join(after[id]["tokens"][: position + 1][-CONTEXT_TOKENS:])
        tokens = {"baseline": before[id]["likeliest"][position], "candidate": after[id]["likeliest"][position]}
        kl = float(comparison.kl[index])
        position += after[id].get("start", 0)
        worst.append({"probe": id, "position": position, "context": context, **tokens, "kl": kl})
    return worst


def _coverage(measured: Measurement, ids: Sequence[str]) -> dict[str, float]:
    if (trace := layer_trace(measured, ids)) is None:
        return {}
    reached = [len(np.unique(layer)) for layer in trace.routing.transpose(1, 0, 2)]
    return {"expert_coverage": sum(reached) / (len(reached) * measured.header.about["experts"])}


def _first_non_finite_layer(measured: Measurement, ids: Sequence[str]) -> list[int]:
    trace = layer_trace(measured, ids)
    if trace is None:
        return []
    positions = np.flatnonzero(np.isnan(trace.sketch).any(axis=(0, 2)))[:1]
    return [measured.header.about["layers"][position] for position in positions]


def _perplexity(logprobs: Logprobs) -> float:
    return float(np.exp(min(-logprobs.chosen.mean(), 80)))
