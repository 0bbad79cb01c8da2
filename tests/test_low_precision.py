"""Kernels on packed weights, with and without quantized activations."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import slow_cases

from moecheck.engines.transformers.quant import QUANTIZERS
from moecheck.formats.activations import ACTIVATION_FORMATS

KERNELS = Path(__file__).with_name("quantized_kernels.py")
CORRECT = [("int8", "w8a8"), ("int8", "w8a8_with_other_levels"), ("fp8", "fp8_in_groups"), ("nvfp4", "w4a4")]


@pytest.fixture
def audit(moecheck, model):
    def call(quant, backend, *flags, on="qwen3_moe"):
        backend = backend if backend.endswith("_mm") else f"{KERNELS}:{backend}"
        return moecheck("audit", "--model", model(on), "--quant", quant, "--backend", backend, "--json", *flags)

    return call


@pytest.mark.parametrize(("architecture", "dtype"), [("qwen3_moe", "bf16"), *slow_cases(("gpt_oss", "fp32"))])
def test_the_int8_kernel_is_real_and_shows_a_small_fault(audit, architecture, dtype):
    result = audit("int8", "int8_mm", "--dtype", dtype, "--layers", "0", on=architecture)
    ran = result.json["target"]["ran"]
    assert (result.code, ran["quantization"], ran["activations"], ran["delegates_to"]) == (0, "real", None, [])
    hot = audit("int8", "int8_mm", "--dtype", dtype, "--layers", "1", "--inject", "scale:expert=3", on=architecture)
    assert hot.causes("audit") == ["scaled x1.03"]


@pytest.mark.parametrize(
    ("quant", "name"), [*CORRECT, ("int4", "int4"), *slow_cases(("nvfp4", "w4a16"), ("mxfp4", "w4a16"))]
)
def test_correct_kernels_pass(audit, quant, name):
    result = audit(quant, name, "--layers", "1")
    assert (result.code, result.json["target"]["ran"]["quantization"]) == (0, "real"), result.out


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("quant", "name"), CORRECT)
def test_quantized_activations_raise_no_alarm(audit, quant, name, seed):
    result = audit(quant, name, "--seed", seed, "--dtype", ["fp32", "bf16"][seed % 2])
    assert result.code == 0, result.out


@pytest.mark.parametrize(
    ("quant", "name", "cause", "experts"),
    [
        ("int8", "w8a8_with_expert_2_hot", "scaled x1.0", [2]),
        ("int8", "w8a8_with_a_neighbours_scale", "unexplained", [0, 1, 2, 4, 5, 6, 7]),
        ("int8", "w8a16_declared_as_w8a8", "activations left unquantized", None),
        ("nvfp4", "w4a4_with_a_wrong_scale", "scaled x0.", None),
        ("nvfp4", "w4a16_without_global_scale", "global scale dropped", None),
    ],
)
def test_a_wrong_scale_fails(audit, quant, name, cause, experts):
    result = audit(quant, name, "--layers", "1")
    assert result.code == 1, result.out
    finding = result.check("audit")["findings"][0]
    assert finding["cause"].startswith(cause) and finding.get("experts") == experts, finding


@pytest.mark.slow
def test_the_selftest_knows_the_faults_of_such_kernels(moecheck, model):
    faults = "unquantized-activations,shifted-packed-scales,dead-expert,zero-scale"
    target = ["--model", model("qwen3_moe"), "--quant", "int8", "--backend", f"{KERNELS}:w8a8"]
    result = moecheck("selftest", *target, "--only", "audit", "--faults", faults, "--json")
    assert sorted(change["result"] for change in result.json["changes"]) == [*["caught"] * 3, "not applicable"]


@pytest.mark.slow
def test_a_baseline_with_quantized_activations_is_recorded_and_passed(moecheck, model):
    target = ["--model", model("qwen3_moe"), "--quant", "int8", "--only", "replay", "--json"]
    recorded = moecheck("record", *target, "--backend", f"{KERNELS}:w8a8")
    assert (recorded.code, recorded.json["target"]["ran"]["activations"]) == (0, "int8"), recorded.out
    assert moecheck("run", *target, "--backend", f"{KERNELS}:w8a8").code == 0
    nearest = moecheck("run", *target, "--backend", "int8_mm")
    assert nearest.code == 0 and nearest.json["baseline"].endswith("float32-int8-act-int8")


def test_a_kernel_that_declares_packed_weights_and_uses_dense_ones_is_not_called_real(audit):
    result = audit("int8", "ignores_its_packed_weights", "--layers", "0")
    assert (result.code, result.causes("ran")) == (1, ["packed weights unused"])
    assert result.json["target"]["ran"]["quantization"] == "simulated"


@pytest.mark.parametrize(
    ("quant", "backend", "flags", "code", "reason"),
    [
        ("none", "int8_mm", [], 2, "Pass --quant int8"),
        ("fp8", "fp8_grouped_mm", ["--device", "cpu"], 125, "needs a Hopper GPU"),
        ("fp8", "misspelt", [], 2, "Did you mean 'fp8'"),
    ],
)
def test_a_kernel_that_cannot_run_says_why_before_loading(audit, quant, backend, flags, code, reason):
    result = audit(quant, backend, *flags)
    assert result.code == code and reason in result.err and "loading" not in result.err


@pytest.mark.slow
def test_the_saved_call_holds_the_packed_weights(audit, tmp_path):
    assert audit("int8", "w8a8_with_a_neighbours_scale", "--layers", "0", "--out", "found").code == 1
    script = [sys.executable, tmp_path / "found/reproduce.py"]
    broken = subprocess.run([*script, f"{KERNELS}:w8a8_with_a_neighbours_scale"], capture_output=True, text=True)
    assert broken.returncode == 1 and "worst row is off by" in broken.stdout, broken.stderr
    assert subprocess.run([*script, f"{KERNELS}:w8a8"]).returncode == 0


@settings(max_examples=40)
@given(st.sampled_from(list(ACTIVATION_FORMATS.values())), st.integers(1, 70), st.integers(-20, 20), st.integers(0, 99))
def test_rounding_activations_is_idempotent_and_scales_with_its_row(form, width, exponent, seed):
    rows = torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    rounded = form.round_trip(rows)
    assert (rounded - rows).norm() < {8: 0.07, 4: 0.45}[form.bits] * rows.norm()
    assert form.round_trip(rounded).allclose(rounded)
    assert form.round_trip(rows * 2.0**exponent).equal(rounded * 2.0**exponent)


@settings(max_examples=15)
@given(st.sampled_from(["int8", "fp8", "fp8-block"]), st.integers(1, 300), st.integers(1, 300))
def test_packed_bytes_times_their_rows_scales_are_the_simulated_weights(quant, rows, columns):
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    _, packed = QUANTIZERS[quant].pack(weight)
    scales = packed.scale.repeat_interleave(128 if quant == "fp8-block" else columns, dim=1)[:, :columns]
    assert (packed.weight.float() * scales).allclose(QUANTIZERS[quant].round_trip(weight))
