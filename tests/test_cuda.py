"""What only a GPU runs: CUDA graphs, and the audit on native kernels."""

import subprocess
import sys

import pytest
import torch
from test_decoding import requests

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU and MOECHECK_TEST_CUDA=1")


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("backend", "is_replayed"), [("batched_mm", True), ("eager", False)])
def test_graphs_are_used_where_the_backend_allows_and_change_no_reply(engine, architecture, backend, is_replayed):
    local, batch = engine(architecture, backend=backend, device="cuda"), requests(40)
    replies = dict(local.generate(batch))
    assert (local.ran()["calls"] < 3 * 12) == is_replayed
    assert [replies[index].tokens for index in range(40)] == [reply.tokens for reply in local.decode_batch(batch, 1)]


def test_a_kernel_that_synchronizes_is_decoded_without_graphs(engine, kernel):
    local, batch = engine(backend=kernel("synchronizes"), device="cuda"), requests(10)
    replies = dict(local.generate(batch))
    assert [replies[index].tokens for index in range(10)] == [reply.tokens for reply in local.decode_batch(batch, 1)]
    assert torch.randn(2, device="cuda").isfinite().all()


def test_an_illegal_access_on_the_device_is_a_failure(model, kernel, tmp_path):
    command = [
        "run",
        "--model",
        model(),
        "--no-baseline",
        "--only",
        "audit,replay",
        "--backend",
        kernel("out_of_bounds"),
    ]
    assert subprocess.run([sys.executable, "-m", "moecheck", *command], cwd=tmp_path).returncode == 1


@pytest.mark.parametrize("backend", ["eager", "grouped_mm", "batched_mm"])
def test_the_audit_in_bf16(moecheck, model, backend):
    audit = [
        "audit",
        "--model",
        model("gpt_oss"),
        "--dtype",
        "bf16",
        "--device",
        "cuda",
        "--backend",
        backend,
        "--json",
    ]
    assert moecheck(*audit).code == 0
    assert moecheck(*audit, "--inject", "scale:layer=1,expert=3").causes("audit") == ["scaled x1.03"]


def test_a_gpu_passes_a_cpus_baseline(moecheck, model, baseline):
    target = ["--model", model(), "--quant", "int8", "--only", "audit,replay,golden"]
    result = moecheck(
        "run", *target, "--device", "cuda", "--baseline", baseline("mixtral", "--quant", "int8", "--device", "cpu")
    )
    assert result.code == 0, result.out
