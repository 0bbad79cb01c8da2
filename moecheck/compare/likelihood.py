"""Whether replies have more unlikely tokens than rounding explains, and whether they were drawn at their temperature.

A healthy server writes a token in one way and scores it in another, so a near-tie in a router can move one token far.
That is rare, and the farther the rarer. So each margin has a rate that healthy servers stay under.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import bdtrc, ndtri


@dataclass(frozen=True)
class Step:
    margin: float  # in nats
    rate: float  # the share of a healthy server's tokens that lie beyond it, at most


@dataclass(frozen=True)
class Allowance:
    steps: Sequence[Step]  # from near to far
    temperature: float  # the share by which rounding biases its estimate, at most

    @property
    def tie(self) -> float:
        return self.steps[0].margin


def _allowance(near: float, far: float, impossible: float, temperature: float) -> Allowance:
    return Allowance((Step(near, 1e-3), Step(far, 3e-5), Step(impossible, 1e-9)), temperature)


# By arithmetic. They are judgement: docs/serving.md says what they were tried on.
ALLOWANCES = {
    "float32": _allowance(0.5, 2.0, 8.0, 0.02),
    "TF32": _allowance(0.75, 3.0, 10.0, 0.02),
    "float16": _allowance(0.75, 3.0, 10.0, 0.02),
    "bfloat16": _allowance(1.0, 4.0, 12.0, 0.03),
    "8-bit activations": _allowance(2.5, 7.0, 20.0, 0.05),
    "4-bit activations": _allowance(5.0, 12.0, 30.0, 0.15),
}
SERVING_SHARE = 0.05  # of the run's false-alarm budget. The likelihood of the tasks' replies has as much
# Unsteady tokens come in runs, so a single reply may have this many times the rate.
RATE_IN_ONE_REPLY = 10
MIN_VARIANCE = 50  # of the temperature's score: under it, the score is too skewed for a normal bound


@dataclass(frozen=True)
class Written:
    """One reply."""

    tokens: int
    margins: Sequence[float]  # only those worth keeping

    def beyond(self, margin: float) -> int:
        return sum(each > margin for each in self.margins)


@dataclass(frozen=True)
class Excess:
    step: Step
    count: int
    tokens: int
    reply: int | None  # if it is in this one alone


def excess(replies: Sequence[Written], allowance: Allowance, alpha: float) -> Excess | None:
    """The farthest step with too many tokens beyond it: in all replies together, or else in one."""
    each_test = alpha / (2 * len(allowance.steps))
    tokens = sum(reply.tokens for reply in replies)
    for step in reversed(allowance.steps):
        counts = [reply.beyond(step.margin) for reply in replies]
        # One run of unsteady tokens is for the test of its own reply.
        apart = sum(min(count, _run_length(step, allowance)) for count in counts)
        if _chance(apart, tokens, step.rate) <= each_test:
            return Excess(step, sum(counts), tokens, None)
        for index, (reply, count) in enumerate(zip(replies, counts, strict=True)):
            if _chance(count, reply.tokens, RATE_IN_ONE_REPLY * step.rate) <= each_test / len(replies):
                return Excess(step, count, reply.tokens, index)
    return None


def fewest_to_fail(step: Step, tokens: int, allowance: Allowance, alpha: float) -> int:
    """Of tokens beyond this step, each in a reply of its own."""
    count = 1
    while count <= tokens and _chance(count, tokens, step.rate) > alpha / (2 * len(allowance.steps)):
        count += 1
    return count


def temperature_bound(variance: float, allowance: Allowance, alpha: float) -> float:
    """How far from 1 the estimated factor on the logits may lie."""
    if variance < MIN_VARIANCE:
        return math.inf
    return allowance.temperature + float(ndtri(1 - alpha / 2)) / math.sqrt(variance)


def _run_length(step: Step, allowance: Allowance) -> int:
    return RATE_IN_ONE_REPLY if step is allowance.steps[0] else 2


def _chance(count: int, tokens: int, rate: float) -> float:
    """Of so many or more."""
    return float(bdtrc(count - 1, tokens, rate)) if count else 1.0
