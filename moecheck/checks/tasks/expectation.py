"""A recipe's figures for a task: whether they are in the score's units, and whether the published one is met."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from moecheck.causes import Cause
from moecheck.checks.tasks.conclusion import GatedScore
from moecheck.checks.tasks.known_metrics import LOG_PERPLEXITY, is_fraction, metric_of
from moecheck.compare import paired
from moecheck.compare.verdict import CheckResult, Finding
from moecheck.config.recipe import TaskSettings
from moecheck.errors import UsageError

MAX_FRACTION_STDERR = 0.5  # of a single coin toss


def validate_units(task: str, settings: TaskSettings, gated: Sequence[str]) -> None:
    """Refuses figures in other units than the score's, such as percent: every run would fail, or none."""
    fractions = [key for key in gated if task == "rouge" or is_fraction(key)]
    if settings.expect and gated[0] in fractions:
        if settings.expect.score > 1:
            raise _in_percent(task, "expect.score", settings.expect.score, gated[0])
        if settings.expect.stderr > MAX_FRACTION_STDERR:
            raise _in_percent(task, "expect.stderr", settings.expect.stderr, gated[0])
    if settings.expect and metric_of(gated[0]) == LOG_PERPLEXITY and LOG_PERPLEXITY not in (settings.metric or ""):
        raise UsageError(
            f"The perplexity of {task} is gated as its natural logarithm. "
            f"Write `metric: {LOG_PERPLEXITY}`, and give `expect` in those units."
        )
    if settings.allowed_drop > 1 and fractions:
        raise _in_percent(task, "allowed_drop", settings.allowed_drop, fractions[0])
    if settings.rule_out and settings.rule_out >= 1 and fractions:
        raise _in_percent(task, "rule_out", settings.rule_out, fractions[0])


def judge_expected(
    result: CheckResult, name: str, scores: np.ndarray, higher_is_better: bool, gate: Mapping[str, Any], alpha: float
) -> bool:
    """Returns whether any scores could have failed."""
    expected = gate["expect"]["score"]
    p = _p_value(scores, higher_is_better, gate)
    result.metrics |= {"expected": expected, "p_value": p}
    result.summary += f"; expected {expected:.4f} ± {gate['expect']['stderr']:.4f}"
    if expected > 1 >= scores.max():
        result.notes.append(f"No item's score is over 1. If {expected:g} is a percentage, write {expected / 100:g}.")
    if p <= alpha:
        message = f"The {name} score of {scores.mean():.4f} is short of the expected {expected:.4f}"
        result.findings.append(Finding(f"{message}: p = {p:.2g}, limit {alpha:.2g}.", Cause.BELOW_EXPECTED_SCORE))
        return True
    worst = paired.worst_score(scores, higher_is_better)
    if worst is None or _p_value(np.full_like(scores, worst), higher_is_better, gate) <= alpha:
        return True
    result.summary += "; underpowered"
    result.notes.insert(0, f"Underpowered: on {len(scores)} items, even a score of {worst:g} would meet `expect`.")
    return False


def against_expected(
    key: str, scores: np.ndarray, higher_is_better: bool, gate: Mapping[str, Any], alpha: float
) -> GatedScore:
    expected = gate["expect"]["score"]
    best = max(1.0, expected, scores.max()) if higher_is_better else min(0.0, scores.min())
    return GatedScore(
        key=key,
        higher_is_better=higher_is_better,
        scores=scores,
        wanted=np.full_like(scores, expected),
        restored=np.full_like(scores, best),
        p_value=lambda scores: _p_value(scores, higher_is_better, gate),
        alpha=alpha,
        stderr=gate["expect"]["stderr"],
    )


def _p_value(scores: np.ndarray, higher_is_better: bool, gate: Mapping[str, Any]) -> float:
    """A one-sided z-test."""
    expected = gate["expect"]["score"]
    shortfall = expected - scores.mean() if higher_is_better else scores.mean() - expected
    shortfall -= gate["allowed_drop"]
    if paired.is_binary(scores) and expected <= 1:
        # The spread follows from the expected score; the sample's own is zero if all are wrong.
        own_error = math.sqrt(expected * (1 - expected) / len(scores))
        shortfall -= 0.5 / len(scores)  # continuity correction
    else:
        own_error = paired.standard_error(scores)
    return float(ndtr(-shortfall / max(math.hypot(own_error, gate["expect"]["stderr"]), 1e-12)))


def _in_percent(task: str, field: str, value: float, key: str) -> UsageError:
    return UsageError(
        f"{field} of {task} is {value:g}, but {key} goes from 0 to 1. "
        f"Write {value / 100:g} for {value:g}%, or name the `metric` that it is meant for."
    )
