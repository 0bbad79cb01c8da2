"""The third answer of a task, `rule_out`, and the lowest passing score: in runs, `diff`, `accept` and nights."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom
from test_bad_input import refused
from test_samples_diff import accuracy, chat_gsm8k, diff, rows_of, save  # noqa: F401 (fixtures)
from test_tasks import right, scripted  # noqa: F401 (a fixture)

from moecheck.checks.tasks.support import rests_on_tasks
from moecheck.compare import paired
from moecheck.compare.drop import Drop
from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.nightly.summary import WORST_STATISTIC, figures_of, summarize
from moecheck.reports.history.nights import Nights
from moecheck.store.history import read_history
from moecheck.store.ran import Ran

# ruff: noqa: F811


def wrong_on(numbers):
    return lambda number, answer: answer + "1" * (number in numbers)


def metrics(result, name="gsm8k"):
    return result.check(name)["metrics"]


@pytest.mark.parametrize(("items", "before", "after"), [(30, 6, 13), (8, 0, 7)])
def test_a_large_drop_on_few_items_is_inconclusive(scripted, moecheck, items, before, after):
    scripted("record", wrong_on(range(before)), "--baseline", "old", limit=items)
    result = scripted("run", wrong_on(range(after)), "--baseline", "old", "--out", "new", limit=items)
    needed = metrics(result)["inconclusive"]["items_needed"]
    assert (result.code, result.json["verdict"]) == (125, "error") and items < needed < 3 * items

    shown = moecheck("diff", "old", "new")
    assert shown.code == 125
    lowest = f"lowest passing score {metrics(result)['lowest_passing_score']:.4f}"
    for report in (shown.out, *(Path("new", name).read_text() for name in ("verdict.md", "report.html"))):
        assert "INCONCLUSIVE: gsm8k" in report and f"Measure about {needed} items" in report and lowest in report
        assert "says nothing for or against" not in report

    rejected = moecheck("accept", "new", "--baseline", "old")
    assert rejected.code == 2 and "no verdict on gsm8k" in rejected.err


@pytest.mark.parametrize(("wrong", "allowed", "code"), [(4, 0, 0), (5, 0, 125), (7, 0.03, 0), (8, 0.03, 125)])
def test_it_begins_5_points_past_the_allowed_drop(scripted, wrong, allowed, code):
    scripted("record", right)
    assert scripted("run", wrong_on(range(wrong)), allowed_drop=allowed).code == code


def test_samples_are_inconclusive_too(diff, moecheck):
    result = diff(chat_gsm8k(items=8), chat_gsm8k(wrong=7, items=8))
    assert result.code == 125 and metrics(result, "quiz")["inconclusive"]["metric"] == "exact_match,flexible-extract"
    assert "Run lm-eval on about" in moecheck("diff", "old", "new").out


@pytest.mark.parametrize(("metric", "usual", "small", "large"), [("f1", 60, 40, 20), ("wer", 20, 26, 34)])
def test_on_another_scale_it_is_5_percent_of_the_score(diff, metric, usual, small, large):
    def scores(odd):
        return rows_of(lambda n: {metric: odd if n < 2 else usual}, items=20)

    assert [diff(scores(usual), scores(odd)).code for odd in (small, large)] == [0, 125]


def test_a_published_score_can_be_inconclusive_but_is_recorded(scripted):
    settings = {"limit": 30, "expect": {"score": 0.8}}
    result = scripted("run", wrong_on(range(9)), "--no-baseline", **settings)
    assert result.code == 125 and metrics(result)["lowest_passing_score"] == pytest.approx(23 / 30)
    assert scripted("run", wrong_on(range(7)), "--no-baseline", **settings).code == 0
    assert scripted("record", wrong_on(range(9)), rule_out=0.01, **settings).code == 0


@pytest.mark.parametrize(
    ("check", "is_alone"),
    [
        (CheckResult("audit", ""), False),
        (CheckResult("trace", ""), False),
        (CheckResult("replay", ""), False),
        (CheckResult("golden", "", {"against_baseline": {}}), False),
        (CheckResult("golden", "", {"divergence_rate": {"smallest_failing": 0.2}}), False),
        (CheckResult("scan", "", findings=[Finding("Wrong.")]), False),
        (CheckResult("golden", "", {"against_prefill": {}}), True),
        (CheckResult("golden", "", {"divergence_rate": {"smallest_failing": None}}), True),
        (CheckResult("audit", "", otherwise="skipped"), True),
        *((CheckResult(name, ""), True) for name in ("scan", "serving", "speculation", "replay-after-load")),
    ],
)
def test_which_checks_vouch_for_a_model(check, is_alone):
    assert rests_on_tasks([check]) == is_alone


def test_beside_replay_a_large_drop_passes_unless_it_is_to_be_ruled_out(moecheck, recipe):
    from moecheck.checks.judging import judge
    from moecheck.checks.registry import read_snapshot

    task = {"data": "builtin", "limit": 4, "shots": 0, "max_tokens": 2}
    assert moecheck("record", recipe(checks=["replay", "gsm8k"], tasks={"gsm8k": task}), "--baseline", "b").code == 0
    better, run = read_snapshot(Path("b")), read_snapshot(Path("b"))
    for record in better.measurements["gsm8k"].records:
        record["scores"] = dict.fromkeys(record["scores"], 1.0)
    assert judge(better, run).outcome == "pass"
    run.measurements["gsm8k"].header.gate["rule_out"] = 0.1
    assert judge(better, run).is_inconclusive
    run.measurements["gsm8k"].header.gate["rule_out"] = None
    del run.measurements["replay"]
    assert judge(better, run).is_inconclusive


def test_the_items_that_rule_out_asks_for_are_enough(scripted):
    scripted("record", right, limit=200)
    few = scripted("run", right, limit=30, rule_out=0.03)
    needed = metrics(few)["inconclusive"]["items_needed"]
    assert few.code == 125 and metrics(few)["lowest_passing_score"] is None
    assert [scripted("run", right, limit=items, rule_out=0.03).code for items in (needed - 1, needed)] == [125, 0]
    assert scripted("run", wrong_on(range(20)), rule_out=0.9).code == 1
    assert scripted("run", right, "--no-baseline", rule_out=0.03).code == 125


def test_a_rule_out_that_makes_no_sense_is_refused(scripted):
    refused(scripted("record", right, rule_out=2), "Write 0.02 for 2%")
    refused(scripted("record", right, rule_out=0.02, allowed_drop=0.03), "larger than allowed_drop")


def flips(random, items, drop, noise):
    return random.choice([1.0, -1.0, 0.0], items, p=[drop + noise / 2, noise / 2, 1 - drop - noise])


@pytest.mark.parametrize("items", [8, 30, 200, 1319])
@pytest.mark.parametrize("drop", [0.01, 0.05, 0.3])
def test_the_bound_covers_the_true_drop(items, drop):
    random, draws = np.random.default_rng(0), 300
    kinds = [
        lambda: flips(random, items, drop, 0),
        lambda: flips(random, items, drop, 0.07),
        lambda: flips(random, items, drop, 0.5),
        lambda: (random.binomial(16, 0.6, items) - random.binomial(16, 0.6 - drop, items)) / 16,
        lambda: np.where(random.random(items) < drop, 1, random.uniform(-0.1, 0.1, items)),
    ]
    misses = [sum(Drop(losses(), 1.0).bound < drop for _ in range(draws)) for losses in kinds]
    assert max(misses) <= binom.ppf(0.999, draws, 0.05)


def test_the_bound_is_no_wider_than_it_must_be():
    losses = flips(np.random.default_rng(0), 1319, 0, 0.07)
    assert Drop(losses, 1.0).bound - losses.mean() < 2 * paired.standard_error(losses)


@pytest.mark.parametrize(("lost", "gained", "items"), [(7, 0, 30), (7, 0, 8), (9, 4, 100)])
def test_the_items_that_would_settle_it_do(lost, gained, items):
    losses, random = np.repeat([1.0, -1.0, 0.0], [lost, gained, items - lost - gained]), np.random.default_rng(0)
    needed = Drop(losses, 1.0).items_to_fail(0.0, 0.004)

    def power(count):
        return np.mean([paired.p_value(random.choice(losses, count)) <= 0.004 for _ in range(300)])

    assert power(needed) > 0.72 > power(needed // 2)


@pytest.mark.parametrize("settings", [{}, {"allowed_drop": 0.1}, {"rule_out": 0.06}], ids=str)
def test_the_lowest_passing_score_passes_and_the_next_does_not(scripted, settings):
    scripted("record", wrong_on(range(90, 100)))

    def run(score):  # with two gains, and losses that are spread too evenly to stop it early
        wrong = [*(37 * n % 90 for n in range(round(92 - 100 * score))), *range(92, 100)]
        return scripted("run", wrong_on(wrong), **settings)

    lowest = metrics(run(0.9))["lowest_passing_score"]
    at, under = run(lowest), run(lowest - 0.01)
    assert at.code == 0 != under.code
    assert metrics(under)["lowest_passing_score"] == pytest.approx(lowest)


def test_nights_tell_an_inconclusive_score_and_show_the_lowest_passing_one(scripted, moecheck):
    def night(wrong, limit=40):
        result = scripted("nightly", wrong_on(range(wrong)), "--history", "history", limit=limit)
        cell = result.json["checks"][0]["metrics"]
        return result.code, cell["kind"], cell["state"]

    scripted("record", right, limit=40)
    assert night(1) == (0, "", "passing")
    assert night(4) == (125, "inconclusive", "newly broken")
    assert night(0, limit=20) == (0, "", "not rechecked")
    results = read_history(Path("history"))
    scores = [each.figures["gsm8k: exact_match,strict-match"] for each in results]
    assert [score.is_beyond_limits for score in scores] == [False, True, False]
    assert Nights(results[:2]).heading("gsm8k: exact_match,strict-match") == "lowest passing 0.975"
    assert moecheck("report", "history").code == 0 and "lowest passing 0.975" in Path("report.html").read_text()


def test_an_inconclusive_night_does_not_clear_a_fall():
    from made_up_history import FELL, judged, result

    from moecheck.reports.history.episodes import follow

    unsure = CheckResult("gsm8k", "", {"inconclusive": {}}, otherwise="error")
    fields = summarize(Verdict({}, Ran(), [unsure]))
    episodes, _ = follow([result(0, **judged(FELL)), result(1, **judged() | fields)])
    assert [(each.problem.kind, each.gone) for each in episodes] == [("quality fell", None), ("inconclusive", None)]


def test_an_old_nights_noise_is_not_shown_as_a_limit():
    from made_up_history import result

    old = result(0, figures={"task: acc": {"value": 0.78, "low": 0.79, "high": 0.81}})
    new = result(1, figures={"task: acc": {"value": 0.78, "low": 0.79, "high": 0.81, "lowest_passing": 0.7}})
    assert Nights([old]).heading("task: acc") == ""
    assert Nights([old, new]).values(old) == [("0.78", "no limit stored", False)]


def test_replays_trend_has_its_worst_statistic(tmp_path, monkeypatch, moecheck):
    import scripted as engines

    engines.install(monkeypatch)
    moecheck("record", engines.write_recipe(engines.Script(), checks=["replay"]))
    failed = moecheck("run", engines.write_recipe(engines.Script(tail_error=1.0), checks=["replay"]), "--json")
    figures = figures_of([CheckResult("replay", "", metrics(failed, "replay"), [Finding("Changed.")])])
    worst = figures[f"replay: {WORST_STATISTIC}"]
    assert failed.code == 1 and not figures["replay: trimmed mean KL"].is_beyond_limits
    assert worst.is_beyond_limits and re.search("shift", worst.statistic)


def test_a_failure_that_no_statistic_shows_leaves_no_healthy_figure():
    found = {"median_kl": 1e-6, "limits": {"median_kl": {"value": 1e-5}}}
    assert [each.value for each in figures_of([CheckResult("replay", "", found)]).values()] == [pytest.approx(0.1)]
    assert not figures_of([CheckResult("replay", "", found, [Finding("Layer 3 departs.")])])
