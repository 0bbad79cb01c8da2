"""Real nights of gsm8k on a scripted engine."""

import pytest
from test_tasks import right, scripted, wrong_every  # noqa: F401 (a fixture)


@pytest.mark.slow
def test_a_night_of_fewer_items_does_not_fix_a_score(scripted):  # noqa: F811
    def night(write, *flags):
        (cell,) = scripted("nightly", write, "--history", "history", *flags, limit=60).json["checks"]
        return cell["metrics"]["state"], " ".join(cell["notes"])

    scripted("record", right, limit=60)
    assert night(wrong_every(2))[0] == "newly broken"
    state, notes = night(right, "--limit", 30)
    assert state == "not rechecked" and "gsm8k on all 60 items (only on 30)" in notes
    assert night(right)[0] == "fixed"
