"""How many unlikely tokens fail a server, and how often a healthy one has so many."""

import math

import numpy as np
import pytest
from scipy.stats import norm

from moecheck.compare.likelihood import ALLOWANCES, Written, excess, fewest_to_fail, temperature_bound

ALLOWANCE = ALLOWANCES["bfloat16"]
NEAR, FAR, IMPOSSIBLE = ALLOWANCE.steps


def at_the_allowed_rates(lengths, random, times=1):
    rates = [times * step.rate for step in ALLOWANCE.steps]
    between = -np.diff([1, *rates, 0])
    beyond = [step.margin + 0.01 for step in ALLOWANCE.steps]
    counts = random.multinomial(lengths, between)[:, 1:]
    return [Written(length, np.repeat(beyond, each).tolist()) for length, each in zip(lengths, counts, strict=True)]


@pytest.mark.parametrize("lengths", [[2000], [300] * 12, [4] * 20 + [20000]], ids=["one", "alike", "uneven"])
@pytest.mark.parametrize("alpha", [0.3, 0.02])
def test_false_alarms_at_the_allowed_rates_stay_under_alpha(lengths, alpha):
    random = np.random.default_rng(0)
    alarms = [excess(at_the_allowed_rates(lengths, random), ALLOWANCE, alpha) is not None for _ in range(600)]
    assert np.mean(alarms) <= alpha


def test_ten_times_those_rates_fail():
    random = np.random.default_rng(0)
    assert all(excess(at_the_allowed_rates([300] * 48, random, times=10), ALLOWANCE, 1e-4) for _ in range(50))


@pytest.mark.parametrize("allowance", ALLOWANCES.values(), ids=ALLOWANCES)
@pytest.mark.parametrize(("replies", "length"), [(25, 60), (100, 200)])
def test_the_fewest_that_are_said_to_fail_do_and_one_less_does_not(allowance, replies, length):
    def found(count, step):
        written = [Written(length, [step.margin + 0.01] * (index < count)) for index in range(replies)]
        return excess(written, allowance, alpha=2.5e-4)

    for step in allowance.steps:
        fewest = fewest_to_fail(step, replies * length, allowance, alpha=2.5e-4)
        assert (found(fewest, step).step, found(fewest, step).count, found(fewest - 1, step)) == (step, fewest, None)


def test_a_run_of_unsteady_tokens_in_one_reply_passes_and_a_collapse_is_named():
    def found(margins):
        return excess([Written(300, margins if index == 7 else []) for index in range(48)], ALLOWANCE, alpha=2.5e-4)

    assert found([NEAR.margin + 1] * 8 + [FAR.margin + 1] * 2) is None
    collapse = found([NEAR.margin + 1] * 60)
    assert (collapse.step, collapse.count, collapse.tokens, collapse.reply) == (NEAR, 60, 300, 7)
    assert found([IMPOSSIBLE.margin + 1]).step == IMPOSSIBLE


def test_no_replies_are_no_excess():
    assert excess([], ALLOWANCE, 0.01) is excess([Written(0, [])], ALLOWANCE, 0.01) is None


def test_the_temperatures_bound_leaves_alpha_outside_and_needs_enough_tokens():
    by_chance = temperature_bound(400, ALLOWANCE, alpha=0.01) - ALLOWANCE.temperature
    assert 2 * norm.sf(by_chance, scale=400**-0.5) == pytest.approx(0.01)
    assert temperature_bound(5, ALLOWANCE, alpha=0.01) == math.inf
