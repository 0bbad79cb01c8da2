"""Judging golden replies' logprobs: against the baseline or the reference, against prefill, and across batch sizes."""

from collections import defaultdict

from moecheck.causes import Cause
from moecheck.checks.golden.fillers import judge_fillers
from moecheck.checks.golden.replies import (
    GATE,
    Replies,
    Reply,
    between,
    by_place,
    decode_against_prefill,
    unrelated_to,
)
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.divergence import list_mass
from moecheck.compare.gating import Distance, Limits
from moecheck.compare.limits import Limit, Scale
from moecheck.compare.verdict import CheckResult, Finding, named
from moecheck.engines.protocol import Logprobs

# Over so few tokens, every statistic is as unsure as replay's tail.
REFERENCE_SLACK = dict.fromkeys((*GATE.statistics, "chosen_shift"), 3.0)
COMPARISONS = {
    "baseline": (Cause.DIFFERS_FROM_BASELINE, "Decoding differs from the baseline"),
    "reference": (Cause.FARTHER_FROM_REFERENCE, "Decoding is farther from the reference than the baseline's"),
    "prefill": (Cause.DECODE_DIFFERS_FROM_PREFILL, "Decoding differs from prefill on the same tokens"),
    "batch": (Cause.DEPENDS_ON_BATCH_SIZE, "Decoding differs from the largest batch's"),
}


def judge_logprobs(result: CheckResult, rows: list[Reply], budget: float | None, context: JudgeContext) -> bool:
    """Returns whether some comparison could have failed."""
    replies = [row for row in rows if row.filler_row is None]
    other_name = "reference" if context.reference else "baseline"
    other = by_place(context.reference or context.baseline)
    own_limits = _own_limits(context)
    limits = {other_name: _limits_for_other(own_limits, budget, context), "prefill": own_limits, "batch": own_limits}
    result.metrics["limits"] = {name: vars(limit) for name, limit in limits[other_name].items()}
    result.metrics["own_limits"] = {name: vars(limit) for name, limit in own_limits.items()}

    distances = _distances(replies, replies, other_name, other)
    for comparison, by_size in distances.items():
        result.metrics[f"against_{comparison}"] = _worst(by_size)
        if finding := _finding(comparison, by_size, limits[comparison]):
            result.findings.append(finding)
    judge_fillers(result, [row for row in rows if row.filler_row is not None], replies, own_limits)
    if finding := _not_greedy(rows, Scale(context.dtype).floor("tie")):
        result.findings.append(finding)
    shown = [name for name in (other_name, "prefill") if name in distances]
    if other:
        result.metrics["identical"] = _worst(distances[other_name])["max_kl"] == 0
    if result.metrics.get("identical"):
        result.summary += f"; logprobs identical to the {other_name}'s"
        shown.remove(other_name)
    if figures := [f"{_worst(distances[name])['mean_kl']:.2g} nats against {name}" for name in shown]:
        result.summary += f"; mean top-{GATE.top_k} KL {', '.join(figures)}"

    unrelated = _distances(replies, [unrelated_to(reply) for reply in replies], other_name, other)
    sighted = [name for name, by_size in unrelated.items() if _finding(name, by_size, limits[name])]
    if not distances:
        result.notes.append("No logprobs were compared: there is no baseline, no prefill, and one batch size.")
    elif other and other_name not in sighted:
        result.notes.append(f"Even unrelated replies would pass for the {other_name}'s. Add golden prompts.")
    if distances and not result.findings:
        result.notes.append(f"Limits: {GATE.describe(limits[other_name])}.")
        if limits[other_name] != own_limits:
            result.notes.append(f"Limits against prefill and the largest batch: {GATE.describe(own_limits)}.")
    if distances and (warning := GATE.blindness(list_mass(Logprobs.join([reply.decode for reply in replies])))):
        result.notes.append(warning)
    return bool(sighted)


def _not_greedy(replies: list[Reply], tie: Limit) -> Finding | None:
    """A broken sampler, or a penalty that is left on, writes other tokens from the right logprobs."""
    margin = max(float((reply.decode.top[:, 0] - reply.decode.chosen).max()) for reply in replies)
    if margin <= tie.value:
        return None
    excess = f"a margin of {margin:.2g} nats is over {tie.shown('tie')}"
    return Finding(f"A token was written that is not the likeliest: {excess}.", Cause.NOT_GREEDY)


def _own_limits(context: JudgeContext) -> Limits:
    """For the run against itself. The noise of another precision says nothing of this one."""
    if context.baseline is None or context.gap:
        return GATE.without_baseline(context.dtype)
    return GATE.within(context.dtype, context.baseline.header.noise)


def _limits_for_other(own_limits: Limits, budget: float | None, context: JudgeContext) -> Limits:
    if context.reference and context.reference_gap:
        reference = by_place(context.reference)
        found = between((reference[place], reply) for place, reply in by_place(context.baseline).items())
        return GATE.from_reference(found, REFERENCE_SLACK, own_limits, context.reference_gap)
    if context.baseline and context.gap:
        return GATE.across(context.gap, context.baseline.header.noise, budget)
    return own_limits


def _distances(
    replies: list[Reply], candidates: list[Reply], other_name: str, other: Replies
) -> dict[str, dict[int, Distance]]:
    """By comparison and batch size. The candidates are compared with the largest batch of `replies`."""
    largest = max(reply.batch_size for reply in replies)
    whole = {reply.id: reply for reply in replies if reply.batch_size == largest}
    distances: dict[str, dict[int, Distance]] = defaultdict(dict)
    for size in dict.fromkeys(reply.batch_size for reply in candidates):
        group = [reply for reply in candidates if reply.batch_size == size]
        if other:
            distances[other_name][size] = between((other[reply.id, size], reply) for reply in group)
        if group[0].prefill is not None:
            distances["prefill"][size] = decode_against_prefill(group)
        if size != largest:
            distances["batch"][size] = between((whole[reply.id], reply) for reply in group)
    return distances


def _worst(by_size: dict[int, Distance]) -> dict[str, float]:
    distances = list(by_size.values())
    return {name: max(distance[name] for distance in distances) for name in distances[0]}


def _finding(comparison: str, by_size: dict[int, Distance], limits: Limits) -> Finding | None:
    failing = {size: distance for size, distance in by_size.items() if GATE.excesses(distance, limits)}
    if not failing:
        return None
    cause, lead = COMPARISONS[comparison]
    first_excess, *_ = GATE.excesses(_worst(failing), limits).values()
    message = f"{lead} at {named('batch size', list(failing))}: {first_excess}."
    return Finding(message, cause, token_counts=sorted(failing) if len(failing) < len(by_size) else None)
