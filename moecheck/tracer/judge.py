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
MAX_CHANCE_OF_A_POSITION = 0.002  # that stray rows of correct links meet at one, in all sequences that reach it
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
INHERITED_SHARE = 0.15  # of what no factor explains of its error
CARRIED_SHARE = 0.5  # likewise, of a right row's error in the link before
MAX_CARRIED_SIZE = 4  # the error of that size, in carried errors
MAX_INHERITED_SIZE = 15  # the error of that size, in inherited errors

# A logit is rounded up to twice, by half an epsilon at most, and so is the largest, from which it is measured.
LOGIT_ROUNDINGS = 2
MIN_LOGPROB_ERROR = 2e-3

RANK_ROUNDINGS = 4  # between two ranks' copies of one row, in epsilons


@dataclass(frozen=True)
class Judged:
    """[N] each."""

    errors: Tensor
    limits: Tensor
    is_judged: Tensor
    wrong: Tensor

    @property
    def typical_limit(self) -> float:
        return float(self.limits[self.is_judged].median())


@dataclass(frozen=True)
class Population:
    groups: Sequence[Tensor]  # the rows of each path that a fault could be confined to, without first rows
    # Of their sequences. They hold a model's huge activations, and after a start token they are all one row.
    is_first: Tensor


def past_limits(errors: Tensor, limits: Tensor, is_suspect: Tensor, population: Population | None = None) -> Tensor:
    """The suspects, if they are more than the tail of correct rows."""
    is_far = is_suspect & (errors > FAR_PAST_LIMIT * limits)
    counting = is_suspect & ~population.is_first if population else is_suspect
    if counting.sum() >= MIN_WRONG_ROWS or is_far.any():
        return is_suspect
    return torch.zeros_like(is_suspect)


def wrong_positions(strays: Tensor, is_judged: Tensor, positions: Tensor) -> Tensor:
    """The places at and after a position where every sequence has a stray, if chance does not explain that.

    `strays` were past their limit in any link so far. Only a few sequences reach a late position, and a fault there
    may show in another layer in each, or one token later.
    """
    is_near = (strays | strays.roll(-1)) & is_judged
    near, judged = (positions.bincount(places.double()) for places in (is_near, is_judged))
    rate = near.sum() / judged.sum()
    with_as_few_rows = judged[judged > 1].long().bincount(minlength=2).cumsum(dim=0)
    chance = with_as_few_rows[judged.long()] * rate**judged
    is_wrong = ((near == judged) & (judged > 1) & (chance < MAX_CHANCE_OF_A_POSITION))[positions]
    return is_wrong | is_wrong.roll(1)


def steadily_off(offsets: Tensor, floors: Tensor, is_judged: Tensor, population: Population) -> Tensor:
    """Rounding has no direction. If the median offset of a group is past its floor: all rows that are off like it."""
    in_floors = offsets / floors
    worst, worst_median = 0.0, 0.0
    for group in population.groups:
        rows = group[is_judged[group]]
        if len(rows) < MIN_ROWS_FOR_MEDIAN:
            continue
        test = MedianTest(in_floors[rows, None], 1.0)
        if test.is_wrong and test.doubt > worst:
            worst, worst_median = float(test.doubt), float(offsets[rows].median())
    if not worst:
        return torch.zeros_like(is_judged)
    return is_judged & (offsets / worst_median > 0.5) & (in_floors.abs() > 1)


def smallest_factor(floors: Tensor, is_judged: Tensor) -> float:
    """That `steadily_off` is sure to see in all rows."""
    return float(floors[is_judged].median()) / FLOOR_SHARE if is_judged.any() else 0.0


def link_limits(noise: Tensor, earlier: Tensor, is_judged: Tensor, population: Population) -> Tensor:
    later = is_judged & ~population.is_first
    tail = noise[later if later.any() else is_judged].quantile(TAIL_QUANTILE)
    return torch.maximum(OWN_NOISE_FACTOR * noise, TAIL_NOISE_FACTOR * tail) + earlier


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
    return abs(common_offset) < MAX_INHERITED_SIZE * float(inherited.median())


def carried_errors(carried: Tensor, shares: Tensor) -> Tensor:
    """A stream of another size turns the row as far as a factor on all its terms would."""
    return carried * shares.norm(dim=1).clamp(min=1)


def logprob_limits(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """In nats."""
    return LOGIT_ROUNDINGS * epsilon(dtype) * logits.abs().amax(dim=1) + MIN_LOGPROB_ERROR


def judge_copies(rank_errors: Tensor, is_judged: Tensor, dtype: torch.dtype) -> tuple[Judged, list[int]]:
    """Also gives the ranks whose copies are wrong. `rank_errors` is [N, ranks]."""
    limit, errors = RANK_ROUNDINGS * epsilon(dtype), rank_errors.amax(dim=1)
    limits = torch.full_like(errors, limit)
    wrong = past_limits(errors, limits, is_judged & (errors > limit))
    ranks = (rank_errors[wrong] > limit).any(dim=0).nonzero()[:, 0]
    return Judged(errors, limits, is_judged, wrong), ranks.tolist()


def epsilon(dtype: torch.dtype) -> float:
    """A GPU's fp32 may be TF32, which is as fine as fp16."""
    return torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps
