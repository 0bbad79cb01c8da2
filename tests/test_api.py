"""The Python API, as a kernel's own test suite would use it."""

from functools import partial
from pathlib import Path

import pytest
import serving_kernels
import torch
from transformers.integrations.moe import grouped_mm_experts_forward

import moecheck as api

SEEN = []
SHAPE = api.Shape(num_experts=16, top_k=2, hidden_size=64, intermediate_size=32)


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
    [({"bakend": "eager"}, "Did you mean 'backend'"), ({"dtype": torch.int8}, "dtype 'int8'")],
)
def test_a_wrong_call_raises(arguments, words):
    with pytest.raises(api.UsageError, match=words):
        api.audit(**arguments)


def times(factor, experts, hidden_states, top_k_index, top_k_weights):
    inner = experts._apply_gate(hidden_states @ experts.gate_up_proj.mT)
    outputs = (inner @ experts.down_proj.mT)[top_k_index, torch.arange(len(hidden_states))[:, None]]
    return factor * (outputs * top_k_weights[:, :, None]).sum(dim=1)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda factor: lambda *arguments: times(factor, *arguments), "<python>:<lambda>"),
        (lambda factor: partial(times, factor), "<python>:partial(times)"),
        pytest.param(
            lambda factor: torch.compile(partial(times, factor), backend="eager"), "<python>:", marks=pytest.mark.slow
        ),
    ],
)
def test_any_callable_at_any_shape_with_nothing_in_the_working_folder(tmp_path, make, name):
    passed = api.audit(model=SHAPE, backend=make(1), dtype=torch.float32, device=torch.device("cpu"))
    assert passed and passed.json["target"]["ran"]["backend"].startswith(name) and "weights are random" in str(passed)
    failed = api.audit(model=SHAPE, backend=make(1.03))
    assert failed.findings[0]["cause"] == "scaled x1.03" and Path(failed.json["snapshot"], "reproduce.py").exists()
    assert not list(tmp_path.iterdir())


def test_a_partial_has_what_its_function_declares():
    assert api.audit(model=SHAPE, backend=partial(serving_kernels.repacked))


@pytest.mark.parametrize(
    "kernel",
    [lambda hidden_states, w1, w2, topk_weights, topk_ids: 0, lambda x, weights, ids, experts: x.new_zeros(x.shape)],
)
def test_a_wrong_signature_is_told_the_right_one(kernel):
    (finding,) = api.audit(model=SHAPE, backend=kernel).findings
    assert "forward(experts, hidden_states, top_k_index, top_k_weights)" in finding["message"]


@pytest.mark.slow
def test_what_cannot_be_done_with_objects_is_refused(model):
    with pytest.raises(api.UsageError, match="top of a module"):
        api.audit(model=model(), backend=partial(times, 1), tp=2)
    with pytest.raises(api.UsageError, match="only the audit"):
        api.run(model=SHAPE)
    with pytest.raises(api.UsageError, match="9 of 8 experts"):
        api.Shape(8, 9, 64, 32)
