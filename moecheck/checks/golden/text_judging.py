"""Judging golden replies that came as text: how soon they diverge, and the logprobs that came with them.

A correct server changes a top token now and then, at a near-tie, and the rest of that reply then says nothing. So what
is gated is the rate: the replies that diverge, over the tokens up to and at the place where they do.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from scipy.special import bdtrc

from moecheck.causes import Cause
from moecheck.checks.golden.logprobs import judge_logprobs
from moecheck.checks.golden.replies import Reply, by_place, comparable_text, diverges_at, read_replies, read_rows
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.limits import Limit, Scale, wider
from moecheck.compare.verdict import CheckResult, Finding, named
from moecheck.store.snapshot import Measurement

CHANCE = 1e-3  # that one comparison fails, were the true rate at its limit

Pair = tuple[Reply, Reply]


@dataclass(frozen=True)
class Divergences:
    replies: int
    diverged: int
    tokens: int  # that could have been the first to differ

    @classmethod
    def among(cls, pairs: Iterable[Pair]) -> Self:
        replies = diverged = tokens = 0
        for first, second in pairs:
            position = diverges_at(first, second)
            replies += 1
            diverged += position is not None
            tokens += min(_token_count(first), _token_count(second)) if position is None else position + 1
        return cls(replies, diverged, tokens)

    @property
    def rate(self) -> float:
        return self.diverged / max(self.tokens, 1)

    def exceed(self, limit: Limit) -> bool:
        return self.diverged > 0 and bdtrc(self.diverged - 1, self.tokens, limit.value) <= CHANCE

    def __str__(self) -> str:
        return f"{self.diverged} of {self.replies} replies diverge, at {self.rate:.0%} of {self.tokens} tokens"


def rate_limit(dtype: str, noise: Mapping[str, Any] | None) -> Limit:
    """Return the divergence rate allowed for each token. It is golden's limit for changed top tokens."""
    scale = Scale(dtype, few_tokens=True)
    if noise and "divergence_rate" in noise:
        return scale.measured("top_changed", noise["divergence_rate"])
    if dtype == "float32":
        return scale.default("top_changed")
    return scale.across("top_changed", {}, "no noise is known")


def smallest_failing_rate(lengths: list[int], limit: Limit) -> float | None:
    """The rate whose average outcome would fail, on replies of these lengths. None if no rate's would."""
    for rate in (percent / 100 for percent in range(1, 101)):
        diverged = sum(1 - (1 - rate) ** length for length in lengths)
        if Divergences(len(lengths), round(diverged), round(diverged / rate)).exceed(limit):
            return rate
    return None


def judge_as_text(result: CheckResult, measured: Measurement, context: JudgeContext) -> bool:
    """Returns whether some comparison could have failed."""
    replies = read_replies(measured)
    if openings := {reply.id for reply in replies if reply.is_opening}:
        result.summary += f", and {len(openings)} short ones"
    sees_logprobs = _judge_logprobs_sent(result, measured, context)
    sizes = sorted({reply.batch_size for reply in replies})
    groups = {size: [reply for reply in replies if reply.batch_size == size] for size in sizes}
    noise = context.baseline.header.noise if context.baseline else None

    whole = {reply.id: reply for reply in groups[sizes[-1]]}
    by_size = {size: Divergences.among((whole[reply.id], reply) for reply in groups[size]) for size in sizes[:-1]}
    own_limit = rate_limit(context.dtype, None if context.gap else noise)
    _gate(result, by_size, own_limit, "the largest batch's", Cause.DEPENDS_ON_BATCH_SIZE)
    _judge_filler_texts(result, measured, own_limit)
    if context.baseline is None:
        return sees_logprobs

    if context.reference:
        result.notes.append("Texts are compared with the baseline's, and not with the reference's.")
    baseline, limit = by_place(context.baseline), own_limit
    if gap := context.gap:
        widened = Scale(gap.coarsest, few_tokens=True).across("top_changed", {}, "the precisions differ")
        limit = wider(widened, rate_limit(gap.coarsest, noise))
    by_size = {size: Divergences.among((baseline[reply.id, size], reply) for reply in groups[size]) for size in sizes}
    _gate(result, by_size, limit, "the baseline's", Cause.DIFFERS_FROM_BASELINE)
    if result.findings and measured.header.about.get("server_template"):
        result.notes.append(
            "The server applies its own chat template. One that writes today's date changes replies too."
        )
    sees_texts = _report_power(result, by_size, limit, [baseline[id, sizes[-1]] for id in whole])
    if lost := _lost_logprobs(measured, context.baseline):
        result.otherwise = "error"
        result.summary = (
            f"The server sent no usable logprobs for {lost}, though the baseline has them. Turn them on in the server, "
            f"or record a baseline without them with `moecheck record --force`. Measured: {result.summary}"
        )
    return sees_texts or sees_logprobs


def _judge_filler_texts(result: CheckResult, measured: Measurement, limit: Limit) -> None:
    """The openings have batches of their own, whose rows must not dilute the others."""
    twins = by_place(measured)
    pairs = [(twins[row.place], row) for row in read_rows(measured) if row.filler_row is not None]
    for is_opening in (False, True):
        by_size = _once_a_prompt([(twin, filler) for twin, filler in pairs if filler.is_opening == is_opening])
        _gate(result, by_size, limit, "those of the same prompts in other rows", Cause.DEPENDS_ON_BATCH_SIZE)


def _once_a_prompt(pairs: list[Pair]) -> dict[int, Divergences]:
    """By batch size. Copies of a prompt share its near-ties, so only the one that diverges first counts."""
    soonest: dict[int, dict[str, Pair]] = defaultdict(dict)
    for twin, filler in sorted(pairs, key=lambda pair: Divergences.among([pair]).rate):
        soonest[filler.batch_size][filler.id] = twin, filler
    return {size: Divergences.among(by_id.values()) for size, by_id in soonest.items()}


def _gate(result: CheckResult, by_size: dict[int, Divergences], limit: Limit, other: str, cause: Cause) -> None:
    failing = {size: found for size, found in by_size.items() if found.exceed(limit)}
    if not failing:
        return
    worst = max(failing.values(), key=lambda found: found.rate)
    message = (
        f"Replies diverge from {other} sooner than rounding explains, at {named('batch size', list(failing))}: "
        f"{worst}, and the limit is {limit.value:.0%} ({limit.origin})."
    )
    result.findings.append(Finding(message, cause, token_counts=list(failing) if failing != by_size else None))


def _report_power(result: CheckResult, by_size: dict[int, Divergences], limit: Limit, baseline: list[Reply]) -> bool:
    """Returns whether replies that share nothing with the baseline's would have failed."""
    worst = max(by_size.values(), key=lambda found: found.rate)
    visible = smallest_failing_rate(list(map(_token_count, baseline)), limit)
    result.metrics["divergence_rate"] = {"value": worst.rate, "limit": vars(limit), "smallest_failing": visible}
    result.summary += f"; against the baseline, {worst}"
    if visible is None:
        result.notes.append("The baseline's replies are too few, or empty, for texts to tell. Add golden prompts.")
    elif not result.findings:
        result.notes.append(
            f"Texts show only a large fault: one that changes about {visible:.0%} of the top tokens. "
            f"The limit is {limit.value:.0%} ({limit.origin}), and must be passed beyond chance."
        )
    return visible is not None


def _judge_logprobs_sent(result: CheckResult, measured: Measurement, context: JudgeContext) -> bool:
    """On the prompts that have logprobs on every side."""
    ids = _ids_with_logprobs(measured)
    if not ids:
        result.summary += "; logprobs skipped"
        result.notes.append("No logprobs were compared: the server sent none that can be used.")
        return False
    if shared := ids & _ids_with_logprobs(context.baseline):
        ids = shared
    elif context.baseline:
        result.summary += "; logprobs not compared with the baseline"
        result.notes.append("The baseline has no logprobs where this run has. Record it again for a finer check.")
    in_reference = shared & _ids_with_logprobs(context.reference)
    ids = in_reference or ids
    baseline = _only(context.baseline, ids) if context.baseline and shared else None
    reference = _only(context.reference, ids) if context.reference and in_reference else None
    narrowed = replace(context, baseline=baseline, reference=reference)
    rows = [row for row in read_rows(_only(measured, ids)) if row.tokens]
    is_sighted = judge_logprobs(result, rows, measured.header.gate.get("max_mean_kl"), narrowed)
    return is_sighted and baseline is not None


def _lost_logprobs(measured: Measurement, baseline: Measurement) -> str | None:
    """Says which replies lack the logprobs that the baseline has for them, if any do."""
    expected, earlier = _ids_with_logprobs(baseline), by_place(baseline)
    if expected and not expected & _ids_with_logprobs(measured):
        return "its replies"
    lacking = [row for row in read_rows(measured) if row.id in expected and _lacks_logprobs(row, earlier[row.place])]
    if lacking:
        return f"{len(lacking)} of its replies, first for {lacking[0].title}"
    return None


def _lacks_logprobs(reply: Reply, earlier: Reply) -> bool:
    """Past a divergence, a token may have no name and so no logprobs. Where that lies is only an estimate."""
    position = diverges_at(earlier, reply)
    shared = len(earlier.tokens) if position is None else min(position, len(earlier.tokens))
    return len(reply.tokens) < shared / 2


def _ids_with_logprobs(measurement: Measurement | None) -> set[str]:
    """At every batch size."""
    replies = by_place(measurement).values()
    return {reply.id for reply in replies} - {reply.id for reply in replies if not reply.tokens}


def _only(measurement: Measurement, ids: set[str]) -> Measurement:
    return replace(measurement, records=[record for record in measurement.records if record["id"] in ids])


def _token_count(reply: Reply) -> int:
    return reply.written.token_count if reply.written and comparable_text(reply) else 0
