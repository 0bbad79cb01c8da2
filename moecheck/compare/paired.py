"""Tests on paired per-item scores. A `loss` is the baseline's score minus the candidate's: positive is worse."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc, ndtr, ndtri, stdtr, stdtrit

MAX_TO_ENUMERATE = 16
POWER = 0.8
# Stakes of the sequential test, and the share of the capital on each. The boldest ends a collapse soonest.
STAKES, CAPITAL = np.array([0.95, 0.7, 0.25]), np.array([0.4, 0.5, 0.1])


@dataclass(frozen=True)
class Budget:
    """One task's share of the run's false alarms, split so that its tests together stay within it.

    `final` and `early` are for each metric. With several, the sequential test yields most of its share: that costs
    a collapse a few more items, where the final test would lose sight of small drops.
    """

    alpha: float
    metrics: int = 1

    @property
    def final(self) -> float:
        share = 0.55 if self.metrics == 1 else 0.8
        return share * self.alpha / self.metrics

    @property
    def early(self) -> float:
        share = 0.35 if self.metrics == 1 else 0.1
        return share * self.alpha / self.metrics

    @property
    def each_reply_test(self) -> float:
        return 0.025 * self.alpha  # empty, cut off, garbled, length


def p_value(losses: np.ndarray, allowed: float = 0.0) -> float:
    """One-sided, against a mean loss of at most `allowed`."""
    p = _sign_flip(losses[losses != 0])
    if allowed > 0 and len(losses) > 1:
        excess, error = losses.mean() - allowed, standard_error(losses)
        # The exact test stays as a bound: the t-test is too eager on few items.
        p = max(p, float(stdtr(len(losses) - 1, -excess / error)) if error else float(excess <= 0))
    return p


def two_sided_p_value(changes: np.ndarray) -> float:
    return min(2 * p_value(changes), 2 * p_value(-changes), 1.0)


def first_certain_loss(losses: np.ndarray, allowed: float, alpha: float) -> int | None:
    """After how many items a regression was certain, if it ever was. Scores lie in [0, 1].

    It bets on each item being a loss. With no regression the bets are fair, and by Ville's inequality the capital
    reaches 1 / alpha with probability at most alpha, however often one looks.
    """
    growth = np.log1p(np.outer((losses - allowed) / (1 + allowed), STAKES)).cumsum(axis=0)
    certain = np.flatnonzero(np.logaddexp.reduce(growth + np.log(CAPITAL), axis=1) >= -math.log(alpha))
    return int(certain[0]) + 1 if len(certain) else None


def interval(losses: np.ndarray, binary: bool, level: float = 0.95) -> tuple[float, float]:
    """For the mean loss. Two made-up items, one lost and one won, keep it from having no width when few differ."""
    step = 1.0 if binary else np.abs(losses).max()
    padded = np.append(losses, [step, -step])
    half = stdtrit(len(padded) - 1, (1 + level) / 2) * padded.std(ddof=1) / math.sqrt(len(padded))
    return float(losses.mean() - half), float(losses.mean() + half)


def standard_error(scores: np.ndarray) -> float:
    return float(scores.std(ddof=1) / math.sqrt(len(scores))) if len(scores) > 1 else 0.0


def is_binary(scores: np.ndarray) -> bool:
    return bool(np.isin(scores, (0, 1)).all())


def is_bounded(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def worst_score(scores: np.ndarray, higher_is_better: bool) -> float | None:
    """The bad end of the scale that these scores seem to be on, or None if it has none."""
    if higher_is_better:
        return 0.0 if scores.min() >= 0 else None
    return 1.0 if is_bounded(scores) else None


def fewest_losses(alpha: float) -> int:
    """Even if nothing is won, this many items must be lost for the exact test to fail."""
    return math.ceil(-math.log2(alpha))


def smallest_visible_drop(losses: np.ndarray, alpha: float, binary: bool) -> float:
    """The drop that these items would show four times in five, at the noise seen in them."""
    count = len(losses)
    z = float(ndtri(1 - alpha) + ndtri(POWER))
    if not binary:
        return z * float(losses.std()) / math.sqrt(count)
    # Harmless flips go both ways, and a real drop adds flips of its own: solve d = z sqrt((flips + d) / n).
    flips = 2 * min((losses > 0).mean(), (losses < 0).mean())
    drop = (z**2 + math.sqrt(z**4 + 4 * count * z**2 * flips)) / (2 * count)
    return max(drop, fewest_losses(alpha) / count)


def _sign_flip(losses: np.ndarray) -> float:
    """Were each loss as likely a gain, how often would the sum be this large? For right or wrong, that is McNemar."""
    if not len(losses):
        return 1.0
    sizes = np.abs(losses)
    if np.ptp(sizes) == 0:
        return float(bdtrc(int((losses > 0).sum()) - 1, len(losses), 0.5))
    if len(losses) > MAX_TO_ENUMERATE:
        return float(ndtr(-losses.sum() / np.linalg.norm(losses)))
    signs = 1 - 2 * ((np.arange(2 ** len(losses))[:, None] >> np.arange(len(losses))) & 1)
    return float((signs @ sizes >= losses.sum() - 1e-12).mean())
