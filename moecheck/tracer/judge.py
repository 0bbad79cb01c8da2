"""Every number and every decision of the trace that the audit's judge lacks. docs/trace.md has them as formulas.

Noise is how far the reference strays from itself when it rounds as the server does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.auditor.judge import MedianTest
from moecheck.auditor.limits import FLOOR_SHARE, MIN_ROWS_FOR_MEDIAN

# A trace has a million rows, so the tail of correct ones reaches just past any limit that is of use.
MIN_WRONG_ROWS = 4
FAR_PAST_LIMIT = 3  # one row is enough if its error is so many limits
ROUTER_ERROR_FACTOR = 1.5  # a fused kernel may route on an input that is rounded otherwise than the tapped one

# One row of a link. A sharp attention head makes a few rows far more sensitive than the rest.
OWN_NOISE_FACTOR = 5
TAIL_NOISE_FACTOR, TAIL_QUANTILE = 3, 0.99
MORE_SIMULATIONS = 7  # before a few rows count as wrong
MANY_WRONG_ROWS = 0.01  # past this share they do without

# Many rows of a link.
MEDIAN_NOISE_FACTOR = 3  # of their median error
MIN_EFFECT_IN_NOISES = 0.5  # a factor on a term must move the stream by this much, or rounding could absorb it
TERM_BIAS_FACTOR = 3  # on the steady factor that rounding alone gives a term
TERM_FLOORS = {torch.float32: 0.005, torch.float16: 0.005, torch.bfloat16: 0.015}
# A norm hides the stream's size. Past a wrong row it is known only roughly, and so is what follows from it.
INHERITED_SHARE = 0.3
MAX_INHERITED_SIZE = 2  # the error of that size, in errors of the wrong row

# The logits are rounded once or twice, and so is the largest, from which the others are measured.
LOGIT_ROUNDINGS = 3
MIN_LOGPROB_ERROR = 2e-3

RANK_ROUNDINGS = 4  # between two ranks' copies of one row, in epsilons


@dataclass(frozen=True)
class Judged:
    """[N] each."""

    errors: Tensor
    limits: Tensor
    is_judged: Tensor
    wrong: Tensor


def past_limits(errors: Tensor, limits: Tensor, is_suspect: Tensor) -> Tensor:
    """The suspects, if they are more than the tail of correct rows."""
    is_far = is_suspect & (errors > FAR_PAST_LIMIT * limits)
    if is_suspect.sum() >= MIN_WRONG_ROWS or is_far.any():
        return is_suspect
    return torch.zeros_like(is_suspect)


def steadily_off(offsets: Tensor, floors: Tensor, is_judged: Tensor, groups: Sequence[Tensor]) -> Tensor:
    """Rounding has no direction. If the median offset of a group is past its floor: all rows that are off like it."""
    in_floors = offsets / floors
    worst, worst_median = 0.0, 0.0
    for group in groups:
        rows = group[is_judged[group]]
        if len(rows) < MIN_ROWS_FOR_MEDIAN:
            continue
        test = MedianTest(in_floors[rows, None], 1.0)
        if test.is_wrong and test.doubt > worst:
            worst, worst_median = float(test.doubt), float(offsets[rows].median())
    if not worst:
        return torch.zeros_like(is_judged)
    return is_judged & (offsets / worst_median > 0.5)


def smallest_factor(floors: Tensor, is_judged: Tensor) -> float:
    """That `steadily_off` is sure to see in all rows."""
    return float(floors[is_judged].median()) / FLOOR_SHARE if is_judged.any() else 0.0


def link_limits(noise: Tensor, inherited: Tensor, is_judged: Tensor) -> Tensor:
    tail = noise[is_judged].quantile(TAIL_QUANTILE)
    return torch.maximum(OWN_NOISE_FACTOR * noise, TAIL_NOISE_FACTOR * tail) + inherited


def needs_more_simulations(is_suspect: Tensor, is_judged: Tensor) -> bool:
    return bool(0 < is_suspect.sum() < MANY_WRONG_ROWS * is_judged.sum())


def median_error_floors(noise: Tensor, inherited: Tensor) -> Tensor:
    return MEDIAN_NOISE_FACTOR * noise + inherited


def term_floors(shares: Tensor, noise: Tensor, inherited: Tensor, bias: float, dtype: torch.dtype) -> Tensor:
    """The least factor on a term that counts, less 1. `shares` is by how much of itself that moves the normed row."""
    visible = (MIN_EFFECT_IN_NOISES * noise + inherited) / shares
    return visible.nan_to_num(torch.inf, torch.inf).clamp(min=max(TERM_FLOORS[dtype], TERM_BIAS_FACTOR * abs(bias)))


def is_inherited(common_offset: float, inherited: Tensor) -> bool:
    """Whether earlier faults can have left the stream's size off by so much."""
    return abs(common_offset) < MAX_INHERITED_SIZE * float(inherited.median()) / INHERITED_SHARE


def logprob_limits(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """In nats."""
    return LOGIT_ROUNDINGS * epsilon(dtype) * logits.abs().amax(dim=1) + MIN_LOGPROB_ERROR


def rank_limit(dtype: torch.dtype) -> float:
    return RANK_ROUNDINGS * epsilon(dtype)


def epsilon(dtype: torch.dtype) -> float:
    """A GPU's fp32 may be TF32, which is as fine as fp16."""
    return torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps
