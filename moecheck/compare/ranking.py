"""How much each of several candidates loses, and whether they differ, from values that are paired unit by unit.

A unit is a task's item, or a block of neighbouring tokens: single tokens are too alike to count as independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import stdtrit

from moecheck.compare import paired

LEVEL = 0.05  # for all the tests of one table together
BLOCK_TOKENS = 32


@dataclass(frozen=True)
class Samples:
    """One measure on the same units for every side."""

    name: str
    higher_is_better: bool
    candidates: list[np.ndarray]  # [units] each
    original: np.ndarray | None = None  # None: the measure is a distance from the original
    weights: np.ndarray | None = None  # the tokens in each unit
    is_logarithm: bool = False  # of a ratio to the original, which is what is shown


@dataclass
class Estimate:
    value: float
    interval: tuple[float, float] | None  # 95%; of the difference from the original, where `difference` is given
    difference: float | None = None
    p_value: float | None = None  # against the original
    is_significant: bool | None = None


@dataclass
class Contest:
    """Two candidates, by their positions."""

    better: int
    worse: int
    p_value: float
    is_significant: bool = False


@dataclass
class Measure:
    name: str
    higher_is_better: bool
    original: float | None
    candidates: list[Estimate]
    contests: list[Contest] = field(default_factory=list)


def block_means(by_text: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each block, and its length. No block spans two texts."""
    blocks = [block for text in by_text for block in np.array_split(text, max(1, len(text) // BLOCK_TOKENS))]
    return np.array([block.mean(dtype=float) for block in blocks]), np.array([len(block) for block in blocks])


def rank(table: Sequence[Samples]) -> list[Measure]:
    measures = [_measure(samples) for samples in table]
    tests: list[Estimate | Contest] = [contest for each in measures for contest in each.contests]
    tests += [estimate for each in measures for estimate in each.candidates if estimate.p_value is not None]
    tests.sort(key=lambda test: test.p_value or 0)
    holds = True
    for done, test in enumerate(tests):  # Holm's method
        holds = holds and (test.p_value or 0) <= LEVEL / (len(tests) - done)
        test.is_significant = holds
    return measures


def _measure(samples: Samples) -> Measure:
    weights = (
        np.ones(len(samples.candidates[0])) if samples.weights is None else samples.weights / samples.weights.mean()
    )
    estimates = [_estimate(samples, values, weights) for values in samples.candidates]
    order = sorted(
        range(len(estimates)), key=lambda position: estimates[position].value, reverse=samples.higher_is_better
    )
    contests = [
        Contest(
            better, worse, paired.two_sided_p_value(weights * (samples.candidates[better] - samples.candidates[worse]))
        )
        for place, better in enumerate(order)
        for worse in order[place + 1 :]
    ]
    original = None if samples.original is None else float(np.average(samples.original, weights=weights))
    return Measure(samples.name, samples.higher_is_better, original, estimates, contests)


def _estimate(samples: Samples, values: np.ndarray, weights: np.ndarray) -> Estimate:
    mean = float(np.average(values, weights=weights))
    if samples.original is not None:
        changes = values - samples.original
        interval = paired.interval(changes, paired.is_binary(np.concatenate([values, samples.original])))
        return Estimate(mean, interval, float(changes.mean()), paired.two_sided_p_value(changes))
    count, bounds = len(values), None
    if count > 1:
        half = float(stdtrit(count - 1, 0.975)) * paired.standard_error(weights * (values - mean))
        bounds = mean - half, mean + half
    if samples.is_logarithm:
        ratios = (_ratio(bounds[0]), _ratio(bounds[1])) if bounds else None
        return Estimate(_ratio(mean), ratios, p_value=paired.two_sided_p_value(weights * values))
    ceiling = 1.0 if samples.higher_is_better else math.inf  # a share, or a divergence
    return Estimate(mean, (max(bounds[0], 0.0), min(bounds[1], ceiling)) if bounds else None)


def _ratio(logarithm: float) -> float:
    return math.exp(min(logarithm, 80))
