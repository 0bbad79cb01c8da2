"""What the items tell of a score's true drop: how large it may be, and how many items would settle it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from moecheck.compare.paired import POWER

CONFIDENCE = 0.95  # one-sided
Z_CONFIDENCE, Z_POWER = float(ndtri(CONFIDENCE)), float(ndtri(POWER))
MAX_ITEMS = 10**7
HALVINGS = 40


@dataclass(frozen=True)
class Drop:
    losses: np.ndarray  # of each item; positive is worse
    worst: float  # the most that one item can lose
    stderr: float = 0.0  # of a published score that the losses are from. No number of items shrinks it

    @cached_property
    def mean(self) -> float:
        return float(self.losses.mean())

    @cached_property
    def bound(self) -> float:
        """The largest true drop that the items leave open. With only losses of 1, it is Wilson's corrected bound."""
        low, high = self.mean, max(self.worst, self.mean)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            if middle - self.mean > self._margin(middle, len(self.losses)):
                high = middle
            else:
                low = middle
        return high

    def items_to_exclude(self, size: float) -> int | None:
        """How many items would rule out a drop of `size` four times in five, if the true drop is the one seen."""
        variance = float(self.losses.var())

        def is_enough(items: int) -> bool:
            luck = Z_POWER * math.sqrt(variance / items)
            return size - self.mean > self._margin(size, items) + luck

        return self._fewest(is_enough) if size > self.mean else None

    def items_to_fail(self, allowed: float, alpha: float) -> int | None:
        """How many items would make the drop seen significant four times in five."""
        z = float(ndtri(1 - alpha)) + Z_POWER
        return self._fewest(lambda items: self.mean - allowed > z * self._error(self._mean_square, items))

    @cached_property
    def _mean_square(self) -> float:
        return float(np.square(self.losses).mean())

    def _margin(self, size: float, items: int) -> float:
        """How far below a true drop of `size` the mean can lie by chance.

        The sample's own spread is zero if no item differs. So it is given the worst losses that it would have missed.
        """
        missed = 1.0 if size >= self.worst else (size - self.mean) / (self.worst - self.mean)
        mean_square = (1 - missed) * self._mean_square + missed * self.worst**2
        variance = max(mean_square - size**2, 0.0)
        half_a_step = 0.5 * max(self.worst, 1.0) / items
        return Z_CONFIDENCE * self._error(variance, items) + half_a_step

    def _error(self, variance: float, items: int) -> float:
        return math.sqrt(variance / items + self.stderr**2)

    def _fewest(self, is_enough: Callable[[int], bool]) -> int | None:
        items = bisect_left(range(MAX_ITEMS), True, lo=len(self.losses) + 1, key=is_enough)
        return items if items < MAX_ITEMS else None
