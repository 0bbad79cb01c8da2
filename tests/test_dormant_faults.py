"""An injected fault that never triggers has tested nothing."""

from pathlib import Path

import pytest
from marks import slow_cases

from moecheck.store.folder import is_snapshot


@pytest.fixture
def audit(moecheck, model):
    return lambda fault, *flags: moecheck("audit", "--model", model(), "--inject", fault, *flags)


@pytest.mark.parametrize(
    ("dormant", "live"),
    [
        ("dead-expert:tokens=1000000-", "dead-expert:tokens=1-"),
        ("scale:after=1000000", "scale:after=1"),
        ("scale:factor=1", "scale:factor=1.1"),
        *slow_cases(
            ("fallback:tokens=1000000-", "fallback:tokens=1-"),
            ("zero-scale:layer=0", "zero-scale:layer=1"),
            ("chunk-dropped:tokens=1-16", "chunk-dropped"),
        ),
    ],
)
def test_it_is_a_wrong_call_and_leaves_no_report(audit, dormant, live):
    result = audit(dormant, "--layers", "1", "--out", "r")
    assert result.code == 2 and "never triggered" in result.err and not Path("r/verdict.json").exists()
    assert audit(live, "--layers", "1").code == 1


def test_a_fault_that_triggers_and_is_missed_still_passes(audit):
    assert audit("scale:factor=1.000001", "--layers", "1").code == 0
    assert audit("scale:factor=1.000001,tokens=1000000-", "--layers", "1").code == 2


def test_it_is_not_recorded_even_by_force(moecheck, model):
    flags = ["--only", "replay", "--inject", "scale:tokens=1000000-", "--force", "--baseline", "b"]
    assert moecheck("record", "--model", model(), *flags).code == 2 and not is_snapshot(Path("b"))


def test_a_failure_from_another_cause_stands(audit, kernel):
    result = audit("scale:tokens=1000000-", "--layers", "1", "--backend", kernel("expert_5_dead"))
    assert result.code == 1 and "never triggered, so it is not the cause" in result.out


def test_in_the_selftest_it_is_neither_missed_nor_caught(moecheck, model):
    """No probe of replay is as short as 3 or 4 tokens."""
    flags = ["--only", "replay", "--faults", "wrong-at-counts,double-allreduce", "--json"]
    result = moecheck("selftest", "--model", model(), *flags)
    assert [change["result"] for change in result.json["changes"]] == ["never triggered", "caught"]
    assert (result.code, result.json["verdict"]) == (125, "error")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code"), [("scale:expert=7,tokens=1000000-", 2), ("scale:expert=7,factor=1.0000002", 0)]
)
def test_among_ranks_it_is_enough_that_it_triggers_on_one(audit, fault, code):
    assert audit(fault, "--ep", "2").code == code
