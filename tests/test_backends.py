"""What ran, and what happens when it cannot."""

import json
import subprocess
import sys

import pytest


@pytest.fixture
def golden(moecheck, recipe):
    return lambda *flags: moecheck("run", recipe(checks=["golden"]), "--no-baseline", "--json", *flags)


@pytest.mark.parametrize("backend", ["deepgemm", "sonicmoe"])
def test_a_backend_that_cannot_run_is_125_before_loading(golden, backend):
    result = golden("--backend", backend, "--device", "cpu")
    assert (result.code, result.json["verdict"]) == (125, "error")
    assert "Install" in result.err and "loading" not in result.err


def test_a_kernels_missing_library_is_named(golden, kernel, tmp_path):
    (tmp_path / "mine.py").write_text("import vendor_moe_library\n")
    for backend in (kernel("needs_missing_library"), "mine.py:forward"):
        result = golden("--backend", backend)
        assert result.code == 125 and "Install 'vendor_moe_library'" in result.out


@pytest.mark.parametrize(("name", "code"), [("always_raises", 1), ("exits_with_success", 1), ("out_of_memory", 125)])
def test_a_kernel_that_breaks_off_never_passes(golden, kernel, name, code):
    result = golden("--backend", kernel(name))
    assert result.code == code and "Traceback" not in result.err


@pytest.mark.slow
def test_delegation_is_reported_and_fails_only_when_forbidden(golden, kernel):
    allowed = golden("--backend", kernel("wraps_grouped_mm"))
    assert (allowed.code, allowed.json["target"]["ran"]["delegates_to"]) == (0, ["grouped_mm"])
    assert golden("--backend", kernel("wraps_grouped_mm"), "--no-delegate").causes("ran") == ["backend delegates"]
    assert golden("--backend", kernel("sound"), "--no-delegate").code == 0


@pytest.mark.parametrize(
    ("name", "builtin"),
    [
        ("wraps_in_a_thread", "grouped_mm"),
        ("wraps_the_module", "eager"),
        ("falls_back_without_its_library", "grouped_mm"),
    ],
)
def test_incident_3_delegation_is_seen_however_it_is_done(moecheck, model, kernel, name, builtin):
    result = moecheck(
        "audit", "--model", model(), "--layers", "0", "--backend", kernel(name), "--no-delegate", "--json"
    )
    assert (result.code, result.causes("ran")) == (1, ["backend delegates"])
    assert result.json["target"]["ran"]["delegates_to"] == [builtin]


def test_incident_3_a_missing_shared_library_is_125_and_named(golden, kernel, tmp_path):
    (tmp_path / "mine.py").write_text("import torch\ntorch.ops.load_library('libvendor_moe.so')\n")
    for backend in (kernel("needs_missing_shared_library"), "mine.py:forward"):
        result = golden("--backend", backend)
        assert result.code == 125 and "libvendor_moe.so" in result.out


def test_grouped_mms_silent_fallback_fails(golden, monkeypatch):
    monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    assert golden("--backend", "grouped_mm").causes("ran") == ["backend fell back"]


def test_calls_that_miss_the_backend_fail_in_their_layer(golden):
    assert golden("--inject", "fallback:layer=1,tokens=1").check("ran")["findings"][0]["layers"] == [1]


def test_experts_left_unquantized_fail_without_the_audit(golden):
    assert golden("--quant", "nvfp4", "--inject", "unquantized:layer=2").causes("ran") == ["left unquantized"]


@pytest.mark.slow
def test_json_is_alone_on_standard_output_whatever_a_kernel_prints(model, kernel, tmp_path):
    command = ["audit", "--model", model(), "--layers", "0", "--backend", kernel("chatty"), "--json"]
    done = subprocess.run([sys.executable, "-m", "moecheck", *command], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "pass")
    assert "from C" in done.stderr and "from Python" in done.stderr


@pytest.mark.slow
def test_backends_says_what_runs_and_it_does(moecheck, golden):
    listed = {entry["name"]: entry for entry in moecheck("backends", "--json").json["backends"]}
    assert listed["eager"]["runs"] and listed["reference"]["runs"]
    for name, entry in listed.items():
        quant = next(iter(entry["quant"]), "none")
        assert golden("--backend", name, "--quant", quant, "--dtype", "bf16").code == (0 if entry["runs"] else 125), (
            entry
        )


@pytest.mark.parametrize(
    ("quant", "loss"),
    [("int8", 0.007), ("fp8", 0.026), ("fp8-block", 0.026), ("nvfp4", 0.095), ("mxfp4", 0.115), ("int4", 0.11)],
)
def test_each_format_loses_what_it_should_on_gaussian_weights(quant, loss):
    import torch

    from moecheck.engines.transformers.quant import QUANTIZERS

    weight = torch.randn(200, 500, generator=torch.Generator().manual_seed(0))
    assert (QUANTIZERS[quant].round_trip(weight) - weight).norm() / weight.norm() == pytest.approx(loss, rel=0.12)
