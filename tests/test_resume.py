"""run --resume on the transformers engine."""

import subprocess
import sys
from pathlib import Path

import pytest
from serving import TASK, wait_for

from moecheck.store.folder import is_snapshot, read_snapshot

KERNEL = "from transformers.integrations.moe import grouped_mm_experts_forward as forward\n"


def items(folder):
    return read_snapshot(Path(folder)).measurements["gsm8k"].records


def test_an_edited_kernel_does_not_inherit_the_old_ones_items(moecheck, recipe):
    flags = ["run", recipe(checks=["gsm8k"], tasks=TASK), "--backend", "mine.py:forward", "--no-baseline", "--out", "r"]
    Path("mine.py").write_text(KERNEL)
    assert moecheck(*flags).code == moecheck(*flags, "--resume").code == 0
    Path("mine.py").write_text(f"{KERNEL}# faster now\n")
    refused = moecheck(*flags, "--resume")
    assert refused.code == 2 and "the kernel's checksum" in refused.err and len(items("r")) == 12


@pytest.mark.slow
def test_a_run_that_was_killed_is_resumed(moecheck, recipe):
    tasks = {"gsm8k": {"data": "builtin", "limit": 1000, "shots": 0, "max_tokens": 24}}
    flags = ["run", recipe(checks=["gsm8k"], tasks=tasks), "--no-baseline", "--out"]
    process = subprocess.Popen([sys.executable, "-m", "moecheck", *flags, "r"])
    wait_for(lambda: is_snapshot(Path("r")) or process.poll() is not None)
    process.kill()
    process.wait()
    assert 0 < len(items("r")) < 1000
    assert moecheck(*flags, "r", "--resume").code == moecheck(*flags, "whole").code == 0
    assert items("r") == items("whole")
