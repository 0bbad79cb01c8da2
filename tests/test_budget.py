"""The checks of a run share one false-alarm budget."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moecheck.checks.judging import _shares_of_budget
from moecheck.store.snapshot import CheckHeader, Manifest, Measurement, Snapshot


@given(
    budget=st.floats(1e-4, 0.5),
    others=st.sets(st.sampled_from(["audit", "replay", "golden", "speculation", "serving"])),
    rescored=st.lists(st.booleans(), max_size=6),
)
def test_the_shares_of_a_run_add_up_to_no_more_than_its_budget(budget, others, rescored):
    headers = {kind: CheckHeader(kind=kind, about={"is_rescored": kind == "serving"}) for kind in others}
    headers |= {f"task {n}": CheckHeader(kind="task", about={"is_rescored": each}) for n, each in enumerate(rescored)}
    run = Snapshot(Manifest(false_alarm_budget=budget), {name: Measurement(each) for name, each in headers.items()})
    spent = []
    for name, header in headers.items():
        for_score, for_replies = _shares_of_budget(name, run)
        spent += [for_score] * (header.kind in ("task", "speculation"))
        spent += [for_replies] * header.about["is_rescored"]
    assert all(share > 0 for share in spent) and sum(spent) <= budget * (1 + 1e-9)
    if rescored:
        assert sum(spent) == pytest.approx(budget)
