import json
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from serving import RECORDINGS

from moecheck.checks.tasks.comparison import Comparison
from moecheck.checks.tasks.replies import judge_replies
from moecheck.compare import paired
from moecheck.compare.divergence import kl_by_token
from moecheck.compare.verdict import CheckResult
from moecheck.engines.protocol import Logprobs

# One of two tasks in a run with a budget of 1%.
BUDGET = paired.Budget(0.005)


def top_k(logits, k):
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    ids = np.argsort(-logprobs, axis=1)[:, :k]
    return Logprobs(ids, np.take_along_axis(logprobs, ids, axis=1), logprobs[:, 0])


@given(seed=st.integers(0, 10**6), change=st.floats(0, 3))
def test_kl_is_exact_on_whole_lists_and_close_on_cut_ones(seed, change):
    generator = np.random.default_rng(seed)
    logits = 5 * generator.normal(size=(8, 60))
    other = logits + change * generator.normal(size=logits.shape)
    exact = stats.entropy(np.exp(logits), np.exp(other), axis=1)
    assert kl_by_token(top_k(logits, 60), top_k(other, 60)) == pytest.approx(exact, abs=1e-6)
    cut = kl_by_token(top_k(logits, 20), top_k(other, 20))
    assert (cut >= 0).all() and (cut <= 1.05 * exact + 1e-3).all() and cut.sum() >= 0.6 * exact.sum() - 1e-6


def test_disjoint_lists_are_far_apart():
    logits = np.linspace(12, -12, 60)[None]
    assert kl_by_token(top_k(logits, 10), top_k(-logits, 10)) > 3


@given(lost=st.integers(0, 60), gained=st.integers(0, 60))
def test_right_or_wrong_scores_get_the_exact_mcnemar_test(lost, gained):
    losses = np.array([1.0] * lost + [-1.0] * gained + [0.0] * 10)
    expected = stats.binomtest(lost, lost + gained, alternative="greater").pvalue if lost + gained else 1
    assert paired.p_value(losses) == pytest.approx(expected)


def alarms(losses, allowed=0.0):
    early = paired.first_certain_loss(losses, allowed, BUDGET.early)
    return early is not None or paired.p_value(losses, allowed) <= BUDGET.final


def alarm_rate(draw, runs, allowed=0.0):
    generator = np.random.default_rng(0)
    return np.mean([alarms(draw(generator), allowed) for _ in range(runs)])


def flips(rate, drop=0.0, items=1319):
    return lambda generator: generator.choice([1.0, -1.0, 0.0], items, p=[rate / 2 + drop, rate / 2, 1 - rate - drop])


@pytest.mark.parametrize("rate", [0.03, 0.07, 0.3])
def test_harmless_flips_stay_within_the_budget_with_a_look_after_every_item(rate):
    assert alarm_rate(flips(rate), 4000) <= BUDGET.alpha


@pytest.mark.parametrize(("rate", "drop"), [(0.03, 0.025), (0.07, 0.04)])
def test_a_drop_of_a_few_points_is_seen(rate, drop):
    assert alarm_rate(flips(rate, drop), 1000) >= 0.8


def test_gsm8k_on_a_gpu_passes_between_healthy_servers_and_fails_with_doubled_attention():
    runs = [json.loads(line) for line in (RECORDINGS / "granite_gsm8k.jsonl").read_text().splitlines()]
    faulty, *healthy = (np.array(list(run["strict-match"]), float) for run in runs)
    assert runs[0]["server"] == "bad-attention-2" and all(alarms(scores - faulty) for scores in healthy)
    assert np.mean([alarms(one - other) for one, other in permutations(healthy, 2)]) <= BUDGET.alpha


@given(st.integers(1, 60))
def test_the_tests_of_all_metrics_share_one_budget(metrics):
    budget = paired.Budget(0.005, metrics)
    assert metrics * (budget.final + budget.early) + 4 * budget.each_reply_test == pytest.approx(budget.alpha)


@pytest.mark.parametrize("metrics", [1, 2, 4])
def test_that_drop_is_seen_in_one_of_several_metrics(metrics):
    """Exactly, over every likely count of lost and gained items, and without the help of the sequential test."""
    limit = paired.Budget(BUDGET.alpha, metrics).final
    counts = [(lost, gained) for lost in range(20, 90) for gained in range(45)]
    seen = [(a, b, 1319 - a - b) for a, b in counts if paired.p_value(np.repeat([1.0, -1.0], [a, b])) <= limit]
    assert stats.multinomial.pmf(seen, 1319, [0.04, 0.015, 0.945]).sum() >= 0.75


@given(st.lists(st.sampled_from([0.0, 0.25, 1.0]), min_size=1, max_size=14), st.booleans(), st.sampled_from([0, 0.3]))
def test_a_metric_is_underpowered_exactly_if_a_collapse_passes(scores, higher_is_better, allowed):
    def compared(candidate):
        sides = [[{"id": str(n), "scores": {"m": s}} for n, s in enumerate(side)] for side in (scores, candidate)]
        return Comparison("m", higher_is_better, list(zip(*sides, strict=True)), allowed, paired.Budget(0.1))

    collapse = compared([float(not higher_is_better)] * len(scores))
    assert compared(scores).is_underpowered == (collapse.fall(is_complete=True) is None)


def test_an_allowed_drop_is_allowed_and_no_more():
    assert alarm_rate(flips(0.03, drop=0.02), 2000, allowed=0.02) <= BUDGET.alpha
    assert alarm_rate(flips(0.03, drop=0.06), 200, allowed=0.02) >= 0.95


@pytest.mark.parametrize("items", [12, 512])
def test_continuous_scores_keep_the_budget_too(items):
    def noise(shift):
        return lambda generator: (generator.normal(shift, 0.05, items) * (generator.random(items) < 0.9)).clip(-1, 1)

    assert alarm_rate(noise(0), 2000) <= BUDGET.alpha
    assert alarm_rate(noise(0.2), 100) >= 0.85


def test_a_model_that_lost_half_its_score_is_failed_within_64_items():
    generator = np.random.default_rng(0)
    runs = [flips(0.03, drop=0.8 / 2, items=64)(generator) for _ in range(500)]
    assert np.mean([paired.first_certain_loss(losses, 0, BUDGET.early) is not None for losses in runs]) >= 0.95


def test_the_smallest_visible_drop_is_about_that():
    losses = flips(0.03)(np.random.default_rng(0))
    drop = paired.smallest_visible_drop(losses, BUDGET.final, binary=True)
    assert 0.7 <= alarm_rate(flips(0.03, drop), 1000) <= 0.9


@given(st.lists(st.sampled_from([-1.0, 0.0, 1.0]), min_size=1, max_size=40))
def test_the_interval_holds_the_mean_and_has_a_width(values):
    low, high = paired.interval(np.array(values), binary=True)
    assert low < np.mean(values) < high


@pytest.mark.parametrize(("reply", "status"), [("the same", "pass"), ("another", "fail")])
def test_a_reply_that_an_earlier_detector_let_through_is_not_newly_garbled(reply, status):
    old, new = {"id": "0", "reply": "the same", "garbled": []}, {"id": "0", "reply": reply, "garbled": ["word-salad"]}
    result = CheckResult("quiz", "")
    judge_replies(result, [(old, new)] * 40, BUDGET)
    assert result.status == status
