"""One metric of a task, compared with the baseline's item by item."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from moecheck.checks.tasks.conclusion import GatedScore
from moecheck.checks.tasks.known_metrics import is_fraction
from moecheck.checks.tasks.replies import Pair, Record
from moecheck.compare import paired


def score_column(records: Iterable[Record], key: str) -> np.ndarray:
    """With NaN where an item has no score: some tasks give a metric for a part of their items only."""
    return np.array([record["scores"].get(key, math.nan) for record in records], dtype=float)


def scores_of(records: Iterable[Record], key: str) -> np.ndarray:
    column = score_column(records, key)
    return column[np.isfinite(column)]


@dataclass(frozen=True)
class Comparison:
    key: str
    higher_is_better: bool
    pairs: list[Pair]  # each with a score on both sides
    allowed_drop: float
    budget: paired.Budget

    @cached_property
    def baseline(self) -> np.ndarray:
        return score_column((pair[0] for pair in self.pairs), self.key)

    @cached_property
    def candidate(self) -> np.ndarray:
        return score_column((pair[1] for pair in self.pairs), self.key)

    @cached_property
    def losses(self) -> np.ndarray:
        return self._losses_to(self.candidate)

    @cached_property
    def p_value(self) -> float:
        return self._p_value_of(self.candidate)

    @property
    def gated_score(self) -> GatedScore:
        return GatedScore(
            key=self.key,
            higher_is_better=self.higher_is_better,
            scores=self.candidate,
            wanted=self.baseline,
            restored=self.baseline,
            p_value=self._p_value_of,
            alpha=self.limit,
        )

    @cached_property
    def members(self) -> dict[str, list[int]]:
        """The positions of each task's items, in a group whose tasks are also tested one by one.

        One task's collapse is lost in the noise of fifty others. An allowed drop is for the group's score, though.
        """
        if self.allowed_drop or "/" not in self.pairs[0][1]["id"]:
            return {}
        positions: dict[str, list[int]] = {}
        for position, (_, record) in enumerate(self.pairs):
            positions.setdefault(record["id"].rpartition("/")[0], []).append(position)
        return positions if len(positions) > 1 else {}

    @property
    def limit(self) -> float:
        """For the p-value of all items together. A group's tasks share the other half."""
        return self.budget.final / 2 if self.members else self.budget.final

    def fall(self, is_complete: bool) -> str | None:
        """How the score fell and why that is no chance, or None if it did not."""
        change = f"went from {self.baseline.mean():.4f} to {self.candidate.mean():.4f}"
        if is_fraction(self.key):
            change += " on a scale of 0 to 1"
        if self.allowed_drop:
            change += f", beyond the allowed drop of {self.allowed_drop:g}"
        is_bounded = paired.is_bounded(self._both)
        if is_bounded and (count := paired.first_certain_loss(self.losses, self.allowed_drop, self.budget.early)):
            return f"{change}: certain after {count} items"
        if not is_complete:
            return None
        if self.p_value <= self.limit:
            return f"{change}: p = {self.p_value:.2g}, limit {self.limit:.2g}"
        for member, positions in self.members.items():
            p, limit = paired.p_value(self.losses[positions]), self.limit / len(self.members)
            if p <= limit:
                before, after = self.baseline[positions].mean(), self.candidate[positions].mean()
                return f"of {member} went from {before:.4f} to {after:.4f}: p = {p:.2g}, limit {limit:.2g}"
        return None

    @cached_property
    def is_underpowered(self) -> bool:
        """Whether the worst possible score on every item would have passed."""
        if self.p_value <= self.limit:
            return False
        worst = paired.worst_score(self._both, self.higher_is_better)
        if worst is None:
            return len(self.pairs) < paired.fewest_losses(self.limit)
        return self._p_value_of(worst) > self.limit

    @cached_property
    def figures(self) -> dict[str, Any]:
        """As the verdict's JSON gives them."""
        changes, binary = self.candidate - self.baseline, paired.is_binary(self._both)
        return {
            "baseline_score": float(self.baseline.mean()),
            "difference": float(changes.mean()),
            "interval": list(paired.interval(changes, binary)),
            "p_value": self.p_value,
            "lost": self._ids(self.losses > 0),
            "gained": self._ids(self.losses < 0),
            "smallest_visible_drop": min(self._estimated_visible_drop, self.largest_drop),
            "underpowered": self.is_underpowered,
        }

    @cached_property
    def largest_drop(self) -> float:
        """To the worst score on every item. Where even that would pass, the whole scale stands for "none shows"."""
        worst = paired.worst_score(self._both, self.higher_is_better)
        if self.is_underpowered:
            return 1.0 if paired.is_bounded(self._both) else math.inf
        return math.inf if worst is None else float(self._losses_to(worst).mean())

    @property
    def _estimated_visible_drop(self) -> float:
        """An approximation, which on few items can exceed all that there is to lose."""
        return self.allowed_drop + paired.smallest_visible_drop(self.losses, self.limit, paired.is_binary(self._both))

    @property
    def _both(self) -> np.ndarray:
        return np.concatenate([self.baseline, self.candidate])

    def _p_value_of(self, scores: np.ndarray | float) -> float:
        return paired.p_value(self._losses_to(scores), self.allowed_drop)

    def _losses_to(self, scores: np.ndarray | float) -> np.ndarray:
        return self.baseline - scores if self.higher_is_better else scores - self.baseline

    def _ids(self, chosen: np.ndarray) -> list[str]:
        return [self.pairs[position][1]["id"] for position in np.flatnonzero(chosen)]
