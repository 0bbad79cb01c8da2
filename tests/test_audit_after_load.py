"""The audit's cheap repeat, on an engine whose fault begins once the first audit is over."""

from dataclasses import replace

import faulty_engine
import pytest
import torch
from faulty_engine import WRONG_EXPERT, Mishap, SetUp

from moecheck.checks.audit import AFTER_LOAD, AuditPlan
from moecheck.checks.judging import judge
from moecheck.checks.registry import read_snapshot
from moecheck.config.loading import parse_recipe
from moecheck.pipeline import gate, runner
from moecheck.pipeline.planning import UnrunPlan

RECIPE = parse_recipe({"checks": ["audit"], "audit": {"max_tokens": 65}})
HEALTHY = SetUp(layers=3, ranks=2, dtype=torch.bfloat16, max_tokens=65)


def run(before=(), after=(), keep_going=False, first=None):
    """The mishaps are those of the first audit, and those of its repeat."""
    early, late = (faulty_engine.Engine(replace(HEALTHY, mishaps=tuple(each))) for each in (before, after))
    plans = {"audit": first or AuditPlan(RECIPE, early), AFTER_LOAD: AuditPlan(RECIPE, late, after_load=True)}
    snapshot = runner.start_snapshot(RECIPE, early, plans)
    runner.Runner(early, snapshot, keep_going=keep_going).measure(plans)
    return snapshot, judge(None, snapshot)


def test_a_healthy_repeat_is_cheap_and_says_what_it_covered():
    first, again = run()[1].checks
    assert (again.name, again.status, again.metrics["experts"]) == (AFTER_LOAD, "pass", 24)
    assert again.metrics["calls"] < first.metrics["calls"] / 8
    assert again.metrics["smallest_gain"] <= 0.1
    assert len(again.notes) == 1 and "experts, router, block" in again.notes[0]


@pytest.mark.parametrize("factor", [1.25, 0.8])
def test_an_expert_that_is_rescaled_after_load_is_named(factor, tmp_path):
    snapshot, verdict = run(after=[Mishap("experts", "one expert", factor - 1, layer=2, rank=1)])
    assert [check.status for check in verdict.checks] == ["pass", "fail"]
    (finding,) = verdict.checks[1].findings
    assert (finding.layers, finding.experts, finding.ranks) == ([2], [WRONG_EXPERT], [1])
    assert finding.factor == pytest.approx(factor, abs=0.01) and "only after load" in finding.message

    gate.store(snapshot, verdict, None, tmp_path / "run")
    assert judge(None, read_snapshot(tmp_path / "run")).checks[1].findings == [finding]


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        (Mishap("router", "misroutes"), "in the router, only after load"),
        (Mishap("block", "routed scale", 0.2), "around the experts, only after load"),
        (Mishap("experts", "nan", tokens=range(1, 2)), "only after load, at 1 tokens"),
    ],
)
def test_the_router_the_block_and_decoding_are_repeated_too(mishap, words):
    (finding,) = run(after=[mishap])[1].checks[1].findings
    assert words in finding.message


def test_a_repeat_that_cannot_be_made_is_no_pass():
    assert [check.status for check in run(after=[Mishap("block", "out of memory")])[1].checks] == ["pass", "error"]


@pytest.mark.parametrize("keep_going", [False, True])
@pytest.mark.parametrize("mishap", [Mishap("experts", "one expert", 0.25), Mishap("down", "stored")])
def test_a_fault_from_before_the_load_is_told_once(mishap, keep_going):
    verdict = run([mishap], [mishap], keep_going)[1]
    assert [check.status for check in verdict.checks] == ["fail", "skipped"]


def test_a_new_fault_shows_beside_an_old_one():
    old, new = (Mishap("experts", "one expert", 0.25, layer) for layer in (0, 1))
    first, again = run([old], [old, new], keep_going=True)[1].checks
    assert [finding.layers for finding in first.findings + again.findings] == [[0], [1]]


@pytest.mark.parametrize(
    "first",
    [
        {"first": UnrunPlan("audit", "skipped", "no agent")},
        {"before": [Mishap("block", "out of memory", tokens=range(7, 8))]},
    ],
)
def test_without_a_first_verdict_the_load_is_not_blamed(first):
    (finding,) = run(after=[Mishap("experts", "one expert", 0.25)], **first)[1].checks[1].findings
    assert "after load" not in finding.message


@pytest.mark.parametrize(
    ("architecture", "parts"), [("deepseek_v3", "experts, router, block"), ("inkling_text", "experts.")]
)
def test_a_real_model_whose_scales_go_wrong_under_load(engine, architecture, parts):
    local = engine(architecture, dtype="bf16")
    plans = {"audit": AuditPlan(RECIPE, local), AFTER_LOAD: AuditPlan(RECIPE, local, after_load=True)}
    snapshot = runner.measure(RECIPE, local, plans, None)
    healthy = judge(None, snapshot).checks[1]
    assert healthy.status == "pass" and f"seeded rows: {parts}" in healthy.notes[0]

    local.model.model.layers[2].mlp.experts.down_proj.data[3] *= 0.8
    snapshot.measurements |= runner.start_snapshot(RECIPE, local, {AFTER_LOAD: plans[AFTER_LOAD]}).measurements
    runner.Runner(local, snapshot).measure({AFTER_LOAD: plans[AFTER_LOAD]})
    (finding,) = judge(None, snapshot).checks[1].findings
    assert (finding.layers, finding.experts, finding.conditions) == ([2], [3], ["after load"])
    assert not snapshot.measurements[AFTER_LOAD].attachments
