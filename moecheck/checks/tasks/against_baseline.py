"""Judging every gated metric of a task against the baseline."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from moecheck.causes import Cause
from moecheck.checks.tasks.comparison import Comparison, score_column
from moecheck.checks.tasks.gated_metrics import Directions, short_name, unknown_direction
from moecheck.checks.tasks.known_metrics import is_fraction
from moecheck.checks.tasks.replies import Pair, show
from moecheck.compare import paired
from moecheck.compare.verdict import CheckResult, Finding
from moecheck.errors import UsageError
from moecheck.store.snapshot import CheckHeader

MAX_FLIPS_LISTED = 20


def judge_scores(
    result: CheckResult, pairs: list[Pair], header: CheckHeader, gated: Directions, budget: paired.Budget
) -> list[Comparison]:
    """Returns first the comparison that tells most, for the summary: one that fell, or else one that could have."""
    comparisons = _comparisons(result, pairs, header, gated, budget)
    if not comparisons:
        return []
    falls = {each.key: fall for each in comparisons if (fall := each.fall(header.complete))}
    if falls:
        message = "; ".join(f"{short_name(key, gated)} {fall}" for key, fall in falls.items())
        result.findings.append(Finding(f"{message}.", Cause.SCORE_FELL))
    fallen = [each for each in comparisons if each.key in falls]
    powered = [each for each in comparisons if not each.is_underpowered]
    lead = (fallen or powered or comparisons)[0]
    result.could_fail = bool(result.findings or powered)

    for each in comparisons:
        result.metrics["gated"][each.key] |= each.figures | {"fell": each.key in falls}
        if each.key == result.metrics["metric"]:
            result.metrics |= each.figures
    result.metrics["underpowered"] = not (fallen or powered)
    _describe_flips(result, lead)
    _describe_power(result, lead, comparisons)
    return [lead, *(each for each in comparisons if each is not lead)]


def require_all_judged(task: str, pairs: list[Pair], gated: Directions, budget: paired.Budget) -> None:
    """Before a task passes: refuses if something that `judge_scores` had to leave out may hide a fall."""
    is_any_judged = False
    for key, higher_is_better in gated.items():
        scored, lacking = _by_score(pairs, key)
        if lacking:
            raise UsageError(f"Item {lacking[0][1]['id']} of {task} has no score for {key}. Name another metric.")
        if scored and higher_is_better is None:
            # An older snapshot may not tell a metric's direction, which matters only if the metric has moved.
            if paired.two_sided_p_value(Comparison(key, True, scored, 0.0, budget).losses) <= budget.final:
                raise unknown_direction(task, key)
        elif scored:
            is_any_judged = True
    if not is_any_judged:
        raise UsageError(
            f"The baseline's {task} has no score for {', '.join(gated)}. "
            "Name a metric that both have, or record a new baseline."
        )


def _comparisons(
    result: CheckResult, pairs: list[Pair], header: CheckHeader, gated: Directions, budget: paired.Budget
) -> list[Comparison]:
    comparisons = []
    for key, higher_is_better in gated.items():
        scored, lacking = _by_score(pairs, key)
        broken = [candidate["id"] for _, candidate in lacking if key in candidate["scores"]]
        if broken and not result.findings:
            message = f"{key} is NaN or infinite in {len(broken)} items, first in {broken[0]}."
            result.findings.append(Finding(message, Cause.NON_FINITE))
        if not (scored or lacking):
            result.notes.append(f"{key} is not gated: the baseline has no score for it.")
        elif higher_is_better is None:
            result.notes.append(f"{key} is not gated: the snapshot does not say which way is better.")
        elif scored:
            comparisons.append(Comparison(key, higher_is_better, scored, header.gate["allowed_drop"], budget))
    return comparisons


def _by_score(pairs: list[Pair], key: str) -> tuple[list[Pair], list[Pair]]:
    """The pairs with a finite score on both sides, and those with one in the baseline alone."""
    in_baseline = np.isfinite(score_column((pair[0] for pair in pairs), key))
    in_candidate = np.isfinite(score_column((pair[1] for pair in pairs), key))
    return list(compress(pairs, in_baseline & in_candidate)), list(compress(pairs, in_baseline & ~in_candidate))


def _describe_flips(result: CheckResult, lead: Comparison) -> None:
    for change in ("lost", "gained"):
        if ids := lead.figures[change]:
            listed = ids if len(ids) <= MAX_FLIPS_LISTED else [*ids[:MAX_FLIPS_LISTED], "..."]
            result.notes.append(f"Items {change} ({len(ids)}): {', '.join(listed)}")
    if result.findings:
        show(result, [lead.pairs[position] for position in np.argsort(-lead.losses, kind="stable")])


def _describe_power(result: CheckResult, lead: Comparison, comparisons: Sequence[Comparison]) -> None:
    count, fewest = len(lead.pairs), paired.fewest_losses(lead.limit)
    if result.metrics["underpowered"]:
        reason = f"it takes {fewest} lost items to fail, and there are fewer to lose"
        if lead.allowed_drop:
            reason = f"no loss on {count} items would be clearly beyond the allowed drop of {lead.allowed_drop:g}"
        result.notes.insert(0, f"Underpowered: {reason}.")
        return
    visible = lead.figures["smallest_visible_drop"]
    if visible >= lead.largest_drop:
        result.notes.append(f"On {count} items, only a collapse of the score is sure to show. Use more items.")
    elif visible > lead.allowed_drop:
        scale = " on a scale of 0 to 1" if is_fraction(lead.key) else ""
        result.notes.append(f"The smallest drop that {count} items would show, 4 times in 5, is {visible:.4f}{scale}.")
    else:
        result.notes.append(f"The smallest drop that would show is any on {fewest} or more of the {count} items.")
    if weak := [each.key for each in comparisons if each.is_underpowered]:
        result.notes.append(f"Too little to lose for a fall to show in: {', '.join(weak)}.")
