"""The Python API, as a kernel's own test suite would use it."""

import pytest
from transformers.integrations.moe import grouped_mm_experts_forward

import moecheck as api

SEEN = []


def counted(experts, hidden_states, top_k_index, top_k_weights):
    SEEN.append(len(hidden_states))
    return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)


def doubled(experts, hidden_states, top_k_index, top_k_weights):
    return 2 * grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_result_is_true_only_for_a_pass(model):
    assert api.audit(model=model(), backend="eager", layers=[1])
    result = api.audit(model=model(), backend=doubled, layers=[1])
    assert not result and (result.verdict, result.exit_code) == ("fail", 1)
    assert result.findings[0]["layers"] == [1] and "scaled x2" in str(result) and "scaled x2" in repr(result)


def test_the_kernel_runs_in_this_process_with_its_state(model):
    SEEN.clear()
    assert api.audit(model=model(), backend=counted, layers=[1]) and SEEN


def test_a_run_with_every_check_skipped_is_a_wrong_call_here_as_on_the_command_line(moecheck, recipe):
    path = recipe(checks=["speculation"])
    assert moecheck("run", path, "--no-baseline").code == 2
    with pytest.raises(api.UsageError, match="No check could be judged"):
        api.run(path, no_baseline=True)


def test_run_and_diff_agree(model, baseline):
    recipe = {"target": {"model": str(model())}}
    result = api.run(recipe, backend=doubled, only=["replay"], baseline=baseline(), out="r")
    assert result.verdict == "fail" and api.diff(baseline(), "r").findings == result.findings


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"bakend": "eager"}, "Did you mean 'backend'"), ({"backend": lambda: 0}, "top of a module")],
)
def test_a_wrong_call_raises(arguments, words):
    with pytest.raises(api.UsageError, match=words):
        api.audit(**arguments)
