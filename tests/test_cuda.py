"""What only a GPU runs: CUDA graphs, and the audit on native kernels."""

import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest
import torch
from test_decoding import requests

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU and MOECHECK_TEST_CUDA=1")

BACKENDS = {"eager": "none", "grouped_mm": "none", "batched_mm": "none", "int8_mm": "int8", "fp8_grouped_mm": "fp8"}


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("backend", "is_replayed"), [("batched_mm", True), ("eager", False)])
def test_graphs_are_used_where_the_backend_allows_and_change_no_reply(engine, architecture, backend, is_replayed):
    local, batch = engine(architecture, backend=backend, device="cuda"), requests(40)
    replies = dict(local.generate(batch))
    assert (local.ran().calls < 3 * 12) == is_replayed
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


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize(("backend", "quant"), BACKENDS.items())
def test_the_audit_in_bf16(moecheck, model, architecture, backend, quant):
    target = ["--model", model(architecture), "--dtype", "bf16", "--backend", backend, "--quant", quant]
    sound = moecheck("audit", *target, "--device", "cuda", "--json")
    assert sound.code == 0, sound.out
    assert sound.json["target"]["ran"]["quantization"] == (None if quant == "none" else "real")
    factor = 1.02 if quant == "fp8" else 1.01
    faulty = moecheck("audit", *target, "--inject", f"scale:layer=1,expert=3,factor={factor}", "--json")
    (finding,) = faulty.check("audit")["findings"]
    assert (finding["layers"], finding["experts"]) == ([1], [3])
    assert finding["factor"] == pytest.approx(factor, abs=0.005)


@pytest.mark.parametrize("backend", ["int8_mm", "fp8_grouped_mm"])
def test_the_selftest_on_the_low_precision_kernels(moecheck, model, backend):
    target = ["--model", model("qwen3_moe"), "--dtype", "bf16", "--backend", backend, "--quant", BACKENDS[backend]]
    faults = "harmless,unquantized-activations,shifted-packed-scales,dead-expert,gate-up-swapped,double-allreduce"
    result = moecheck("selftest", *target, "--faults", faults)
    assert result.code == 0, result.out


def test_the_fp8_kernel_takes_a_checkpoints_weights(moecheck, model, tmp_path):
    checkpoints.quantize(model("qwen3_moe", **checkpoints.SHAPE), tmp_path / "fp8", "FP8_DYNAMIC")
    result = moecheck("audit", "--model", "fp8", "--dtype", "bf16", "--backend", "fp8_grouped_mm", "--json")
    assert (result.code, result.json["target"]["ran"]["activations"]) == (0, "fp8"), result.out


@pytest.mark.parametrize("name", ["monolithic", "repacked"])
def test_a_kernel_that_repacks_passes_with_the_whole_block(moecheck, model, name):
    backend = f"{Path(__file__).with_name('serving_kernels.py')}:{name}"
    result = moecheck("audit", "--model", model("deepseek_v3"), "--dtype", "bf16", "--backend", backend, "--json")
    assert result.code == 0 and "shared expert" in result.check("audit")["metrics"]["parts"], result.out


def test_tf32_is_the_kernels_choice_and_never_the_oracles(moecheck, model):
    torch.set_float32_matmul_precision("high")
    try:
        check = moecheck("audit", "--model", model("phimoe"), "--dtype", "fp32", "--backend", "eager", "--json").check(
            "audit"
        )
    finally:
        torch.set_float32_matmul_precision("highest")
    assert check["status"] == "pass" and "TF32" in check["metrics"]["rounding"][0], check


def test_device_auto_takes_the_gpus(moecheck, model):
    result = moecheck("audit", "--model", model(), "--device", "auto", "--json")
    assert result.code == 0 and torch.cuda.get_device_name() in result.json["target"]["ran"]["device"]


def test_a_gpu_passes_a_cpus_baseline(moecheck, model, baseline):
    target = ["--model", model(), "--quant", "int8", "--only", "audit,replay,golden"]
    result = moecheck(
        "run", *target, "--device", "cuda", "--baseline", baseline("mixtral", "--quant", "int8", "--device", "cpu")
    )
    assert result.code == 0, result.out
