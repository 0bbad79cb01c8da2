"""A score that did not fail is not yet as good as the baseline's: it passes, or it is inconclusive."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from moecheck.checks.tasks.gated_metrics import short_name
from moecheck.compare import paired
from moecheck.compare.drop import CONFIDENCE, Drop
from moecheck.compare.verdict import INCONCLUSIVE, CheckResult

LARGE_DROP = 0.05  # 5 points of a fraction, and 5% of a score that is over 1
ROUNDING = 1e-9  # so that 5 items of 100 are 5 points
LOWEST_PASSING, HIGHEST_PASSING = "lowest_passing_score", "highest_passing_score"


@dataclass(frozen=True)
class Demands:
    allowed_drop: float
    rule_out: float | None
    tasks_alone: bool  # no other check vouches for the model


@dataclass(frozen=True)
class GatedScore:
    """One metric, against the baseline's items or a published figure."""

    key: str
    higher_is_better: bool
    scores: np.ndarray
    wanted: np.ndarray  # for each item: the baseline's score, or the published one
    restored: np.ndarray  # for each item: its score, had it lost nothing
    p_value: Callable[[np.ndarray], float]  # of a fall to these scores
    alpha: float
    stderr: float = 0.0  # of the published score

    def drop(self, scores: np.ndarray) -> Drop:
        # A scale with no ends goes by the largest score seen.
        scale = max(1.0, float(np.abs([self.scores, self.wanted]).max()))
        losses = self.wanted - scores if self.higher_is_better else scores - self.wanted
        return Drop(losses, scale, self.stderr)


def conclude(result: CheckResult, gated: Sequence[GatedScore], demands: Demands) -> None:
    """The first of `gated` is the metric that the summary gives."""
    doubts = {}
    for each in gated:
        figures = _figures(each, demands)
        result.metrics["gated"][each.key] |= figures
        if each.key == result.metrics["metric"]:
            result.metrics |= figures
        if each is gated[0]:
            result.summary += f"; {_describe(each, figures)}"
        if doubt := _doubt(each, each.scores, demands):
            doubts[each.key] = doubt, _items_needed(each, demands)
    if not doubts or result.status != "pass":
        return
    key = min(doubts, key=lambda key: doubts[key][1] or np.inf)
    doubt, items = doubts[key]
    remedy = f"About {items} items would settle it" if items else "No number of items is likely to settle it"
    leave_open(result, f"{short_name(key, result.metrics['gated'])} {doubt}. {remedy}", key, items)


def leave_open(result: CheckResult, reason: str, key: str, items: int | None) -> None:
    result.otherwise = "error"
    result.metrics[INCONCLUSIVE] = {"metric": key, "items_needed": items}
    result.summary = f"inconclusive: {reason}. Measured: {result.summary}"


def _doubt(gated: GatedScore, scores: np.ndarray, demands: Demands) -> str | None:
    """Why these scores are no pass, even if their fall is not significant."""
    drop, wanted = gated.drop(scores), float(gated.wanted.mean())
    change = f"went from {wanted:.4f} to {scores.mean():.4f}"
    if demands.rule_out and drop.bound >= demands.rule_out:
        return f"{change}, and {len(scores)} items do not rule out a drop of {demands.rule_out:g}"
    if demands.tasks_alone and _is_large(drop, wanted, demands):
        chance = f"p = {gated.p_value(scores):.2g}, limit {gated.alpha:.2g}"
        return f"{change}, which is not significant on {len(scores)} items ({chance})"
    return None


def _is_large(drop: Drop, wanted: float, demands: Demands) -> bool:
    return drop.mean - demands.allowed_drop >= LARGE_DROP * max(1.0, abs(wanted)) - ROUNDING


def _items_needed(gated: GatedScore, demands: Demands) -> int | None:
    """Until it fails or passes, whichever comes first, if the drop stays as it is."""
    drop = gated.drop(gated.scores)
    to_fail = drop.items_to_fail(demands.allowed_drop, gated.alpha)
    cannot_pass = demands.tasks_alone and _is_large(drop, float(gated.wanted.mean()), demands)
    if cannot_pass or not demands.rule_out:
        return to_fail
    return min(filter(None, [to_fail, drop.items_to_exclude(demands.rule_out)]), default=None)


def _figures(gated: GatedScore, demands: Demands) -> dict[str, float | None]:
    name = LOWEST_PASSING if gated.higher_is_better else HIGHEST_PASSING
    figures = {name: _worst_passing_score(gated, demands)}
    if demands.rule_out:
        figures["drop_bound"] = gated.drop(gated.scores).bound
    return figures


def _describe(gated: GatedScore, figures: dict[str, float | None]) -> str:
    name = LOWEST_PASSING if gated.higher_is_better else HIGHEST_PASSING
    score = figures[name]
    words = name.replace("_", " ")
    words += ": none on these items" if score is None else f" {score:.4f}"
    if (bound := figures.get("drop_bound")) is not None:
        words += f"; a drop over {max(bound, 0):.4f} is ruled out with {CONFIDENCE:.0%} confidence"
    return words


def _worst_passing_score(gated: GatedScore, demands: Demands) -> float | None:
    """A paired test has no fixed limit, so this run's items are ruined, or restored, until the answer changes.

    None if the run does not pass even with nothing lost, or if nothing on an endless scale would fail.
    """

    def passes(scores: np.ndarray) -> bool:
        return gated.p_value(scores) > gated.alpha and not _doubt(gated, scores, demands)

    scores = gated.scores
    sign = 1 if gated.higher_is_better else -1
    lost = sign * (gated.restored - scores)
    if not passes(scores):
        order = [item for item in np.argsort(lost, kind="stable") if lost[item] > 0]
        count = bisect_left(range(len(order) + 1), True, key=lambda n: passes(_with(scores, gated.restored, order[:n])))
        return float(_with(scores, gated.restored, order[:count]).mean()) if count <= len(order) else None

    both = np.concatenate([scores, gated.wanted])
    end = paired.worst_score(both, gated.higher_is_better)
    worst_seen = sign * (sign * both).min()
    ruined = np.full_like(scores, worst_seen if end is None else end)
    # Those with the most to lose come first. Gains come last: they are the noise that the test allows for.
    order = list(np.lexsort((-sign * scores, lost < 0)))
    count = bisect_left(range(len(order) + 1), True, lo=1, key=lambda n: not passes(_with(scores, ruined, order[:n])))
    if end is None and count > len(order):
        return None
    return float(_with(scores, ruined, order[: count - 1]).mean())


def _with(scores: np.ndarray, others: np.ndarray, items: Iterable[int]) -> np.ndarray:
    chosen, changed = list(items), scores.copy()
    changed[chosen] = others[chosen]
    return changed
