"""An audit of single layers covers the same parts whatever the kernel imports."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = """
import torch


def correct(experts, hidden_states, ids, weights, lost=None):
    output = torch.zeros_like(hidden_states)
    for expert in set(range(experts.num_experts)) - {lost}:
        rows, slots = torch.where(ids == expert)
        part = experts._apply_gate(hidden_states[rows] @ experts.gate_up_proj[expert].T) @ experts.down_proj[expert].T
        output.index_add_(0, rows, part * weights[rows, slots, None])
    return output


def broken(*arguments):
    return correct(*arguments, lost=5)


def compiles_late(*arguments):
    torch.compile(correct)
    assert torch._dynamo.config.recompile_limit > 1000
    return correct(*arguments)
"""


@pytest.fixture
def audit(moecheck, model):
    Path("plain.py").write_text(KERNELS)
    return lambda kernel, *flags: moecheck(
        "audit", "--model", model("deepseek_v3"), "--backend", f"plain.py:{kernel}", "--json", *flags
    )


@pytest.mark.slow
def test_a_kernel_that_imports_only_torch_has_its_block_checked(model, tmp_path):
    (tmp_path / "plain.py").write_text(KERNELS)
    flags = ["--model", model("deepseek_v3"), "--backend", "plain.py:correct", "--random-weights", "--json"]
    done = subprocess.run([sys.executable, "-m", "moecheck", "audit", *flags], cwd=tmp_path, capture_output=True)
    (check,) = json.loads(done.stdout)["checks"]
    assert done.returncode == 0 and {"experts", "router", "shared expert"} <= set(check["metrics"]["parts"])


def test_a_failure_is_named(audit):
    (finding,) = audit("broken", "--layers", "2").check("audit")["findings"]
    assert (finding["layers"], finding["experts"], finding["cause"]) == ([2], [5], "expert dead")


def test_a_kernel_that_compiles_late_stays_compiled(audit):
    assert audit("compiles_late", "--layers", "2").code == 0
