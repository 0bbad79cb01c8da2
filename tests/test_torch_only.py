"""An audit of single layers that does without transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moecheck.config.target import Target
from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.layers import find_moe_layers
from moecheck.engines.transformers.source import ModelSource
from moecheck.engines.transformers.stand_in import ARCHITECTURES, StandInSource, has_stand_in

KERNELS = """
import atexit, sys, torch

atexit.register(lambda: print("imported:", sorted({"transformers", "torch._dynamo"} & set(sys.modules))))


def correct(experts, hidden_states, ids, weights, lost=None):
    output = torch.zeros_like(hidden_states)
    for expert in set(range(experts.num_experts)) - {lost}:
        rows, slots = torch.where(ids == expert)
        part = experts._apply_gate(hidden_states[rows] @ experts.gate_up_proj[expert].T) @ experts.down_proj[expert].T
        output.index_add_(0, rows, part * weights[rows, slots, None])
    return output


def broken(*arguments):
    return correct(*arguments, lost=5)


def asks_for_more(experts, hidden_states, *routing):
    assert experts.config.get_text_config().hidden_size == 64
    if len(hidden_states) > 1000:
        from transformers.integrations.moe import grouped_mm_experts_forward

        return grouped_mm_experts_forward(experts, hidden_states, *routing)
    return experts(hidden_states, *routing)


def compiles_late(*arguments):
    torch.compile(correct)
    assert torch._dynamo.config.recompile_limit > 1000
    return correct(*arguments)
"""


@pytest.fixture
def audit(model, tmp_path):
    (tmp_path / "plain.py").write_text(KERNELS)

    def run(kernel, *flags):
        target = ["--model", model("deepseek_v3"), "--backend", f"plain.py:{kernel}"]
        command = [sys.executable, "-m", "moecheck", "audit", *target, "--json", *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return json.loads(done.stdout), done.stderr

    return run


def plain_attributes(module):
    return {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | None)}


@pytest.mark.parametrize(
    ("kind", "settings"), [*((kind, {}) for kind in ARCHITECTURES), ("qwen3_moe", {"decoder_sparse_step": 2})]
)
def test_a_stand_in_is_as_the_models_own_experts(model, kind, settings):
    target = Target(model=str(model(kind, **settings)))
    own, stand_in = ModelSource(target), StandInSource(target)
    assert has_stand_in(own.files.config)
    for real, plain in zip(find_moe_layers(own.skeleton), find_moe_layers(stand_in.skeleton), strict=True):
        assert (real.path, real.top_k, type(real.experts).__name__) == (
            plain.path,
            plain.top_k,
            type(plain.experts).__name__,
        )
        assert plain_attributes(real.experts).items() <= plain_attributes(plain.experts).items()
        torch.testing.assert_close(Checkpoint(stand_in).read(plain), Checkpoint(own).read(real), rtol=0, atol=0)
    sample = torch.randn(3, 8)
    assert torch.equal(real.experts._apply_gate(sample), plain.experts._apply_gate(sample))


@pytest.mark.parametrize("change", [{"hidden_act": "gelu"}, {"first_k_dense_replace": None}, {"model_type": "gpt_oss"}])
def test_any_other_model_has_none(model, change):
    assert not has_stand_in(json.loads((model("deepseek_v3") / "config.json").read_text()) | change)


@pytest.mark.slow
def test_a_pass_says_that_the_block_was_left_out(audit):
    verdict, told = audit("correct", "--random-weights")
    (check,) = verdict["checks"]
    assert (verdict["verdict"], check["metrics"]["parts"]) == ("pass", ["experts"]) and "imported: []" in told
    assert any("router and the block are not checked" in note for note in check["notes"])


@pytest.mark.slow
def test_a_failure_is_named_and_can_be_repeated(audit, tmp_path):
    verdict, told = audit("broken", "--layers", "2")
    (finding,) = verdict["checks"][0]["findings"]
    assert (finding["layers"], finding["experts"], finding["cause"]) == ([2], [5], "expert dead")
    assert "imported: []" in told
    command = [sys.executable, Path(verdict["snapshot"], "reproduce.py")]
    assert (
        "experts in every wrong row: 5" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    )


@pytest.mark.slow
def test_a_kernel_that_asks_for_more_gets_it_and_is_seen_to_delegate(audit, tmp_path):
    verdict, _ = audit("asks_for_more", "--layers", "2")
    assert (verdict["verdict"], verdict["target"]["ran"]["delegates_to"]) == ("pass", ["eager", "grouped_mm"])
    failed, _ = audit("broken", "--layers", "2")
    command = [sys.executable, Path(failed["snapshot"], "reproduce.py"), "plain.py:asks_for_more"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_a_kernel_that_compiles_late_stays_compiled(audit):
    assert audit("compiles_late", "--layers", "2")[0]["verdict"] == "pass"
