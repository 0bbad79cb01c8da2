"""The script that is saved with a failing call."""

import subprocess
import sys
from pathlib import Path

import pytest

import moecheck as api

KERNEL = """
import atexit, sys, torch

if "moecheck" not in sys.modules:
    atexit.register(lambda: print("imported transformers:", "transformers" in sys.modules))


def correct(experts, hidden_states, ids, weights, columns_lost=0):
    output = torch.zeros_like(hidden_states)
    for expert in range(experts.num_experts):
        rows, slots = torch.where(ids == expert)
        part = experts._apply_gate(hidden_states[rows] @ experts.gate_up_proj[expert].T) @ experts.down_proj[expert].T
        part[:, 40 : 40 + columns_lost * (expert == 3)] = 0
        output.index_add_(0, rows, part * weights[rows, slots, None])
    return output


def broken(*arguments):
    return correct(*arguments, columns_lost=4)


def asks_the_config(experts, *arguments):
    experts.config.get_text_config()
    return correct(experts, *arguments)
"""


def reproduce(result, *arguments):
    script = Path(result.json["snapshot"], "reproduce.py")
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "plain.py"
    path.write_text(KERNEL)
    return path


@pytest.fixture(scope="module")
def found(kernels):
    return api.audit(model=api.Shape(8, 2, 64, 32), backend=f"{kernels}:broken", out=kernels.with_name("found"))


def test_it_shows_the_wrong_rows_columns_and_experts_with_torch_alone(found, kernels):
    broken = reproduce(found, f"{kernels}:broken")
    lines = broken.stdout.splitlines()
    assert broken.returncode == 1, broken.stderr
    assert lines[1:4] == ["wrong rows (1 of 1): 0", "experts in every wrong row: 3", "wrong columns: 40, 41, 42, 43"]
    assert float(lines[5].split()[2]) == 0 != float(lines[5].split()[3]) and "imported transformers: False" in lines


@pytest.mark.slow
def test_a_kernel_that_needs_more_gets_the_models_own_class(found, kernels):
    mended = reproduce(found, f"{kernels}:asks_the_config")
    assert mended.returncode == 0 and "imported transformers: True" in mended.stdout and "wrong" not in mended.stdout


@pytest.mark.slow
def test_a_kernel_with_no_name_must_be_given_one(tmp_path):
    result = api.audit(model=api.Shape(8, 2, 64, 32), backend=lambda _, rows, *__: 2 * rows, out=tmp_path)
    unnamed = reproduce(result)
    assert unnamed.returncode == 2 and "file.py:function" in unnamed.stderr
