"""Rounding alone must raise no alarm, and a fault must still stand out from it: on a GPU's recordings, and scripted."""

import tarfile
from contextlib import nullcontext
from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
import rounding_kernels
import scripted
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Script
from serving import RECORDINGS

from moecheck.agents.dither import dithered
from moecheck.checks.judging import judge
from moecheck.checks.registry import read_snapshot
from moecheck.config.files import SHIPPED
from moecheck.pipeline.diffing import diff

BF16 = ["vllm", "vllm-eager", "vllm-triton-attention", "sglang", "transformers"]
FP8 = ["fp8-vllm", "fp8-vllm-eager"]
HEALTHY = [*BF16, *FP8, "kv-fp8"]
# Recorded after the limits were set. These two baselines have the model's response to rounding.
DITHERED = ["dithered-vllm", "dithered-fp8-vllm"]
NEWEST = ["sglang-1.0", "fp16-sglang-1.0", "fp8-sglang-1.0", "vllm-0.36-tp2", "tf32-vllm-0.36", "fp8-kv-vllm-0.36"]
IN_THE_PACKAGE = SHIPPED / "baselines/ibm-granite--granite-3.1-1b-a400m-instruct/quick/float32-none"
SERVER = Script(engine="vllm", dtype="bfloat16", dithers=True)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    for name in ("granite_h200.tar.xz", "granite_h200_newest.tar.xz"):
        with tarfile.open(RECORDINGS / name) as archive:
            archive.extractall(folder, filter="data")
    return folder


def shares_used(verdict):
    """Of each limit of replay and golden."""
    replay, golden = (check.metrics for check in verdict.checks)
    gated = [(replay, replay["limits"]), (golden["against_baseline"], golden["limits"])]
    gated += [(golden[f"against_{other}"], golden["own_limits"]) for other in ("prefill", "batch")]
    return [found[name] / limit["value"] for found, limits in gated for name, limit in limits.items()]


def with_ruined(snapshot, places):
    """Its likeliest tokens there are the least likely ones of its lists."""
    for probe, position in places:
        arrays = snapshot.measurements["replay"].arrays
        arrays[f"{probe}/top_ids"] = ids = arrays[f"{probe}/top_ids"].copy()
        ids[position] = ids[position, ::-1]
    return snapshot


@pytest.mark.parametrize(
    ("baseline", "run"), [*permutations(HEALTHY, 2), *product(DITHERED, [*NEWEST, "transformers", "fp8-vllm"])]
)
def test_healthy_servers_pass_against_each_other_with_a_third_to_spare(recorded, baseline, run):
    verdict = diff(recorded / baseline, recorded / run)
    assert verdict.outcome == "pass" and max(shares_used(verdict)) <= 2 / 3


@pytest.mark.parametrize("run", [*HEALTHY, *NEWEST])
def test_healthy_servers_pass_against_the_shipped_baseline(recorded, run):
    verdict = diff(IN_THE_PACKAGE, recorded / run)
    assert verdict.outcome == "pass" and max(shares_used(verdict)) <= 2 / 3


@pytest.mark.parametrize(
    ("baseline", "run"),
    [*product([*BF16, DITHERED[0]], ["bad-attention-2"]), *product([*FP8, DITHERED[1]], ["fp8-bad-attention-2"])],
)
def test_one_layers_doubled_attention_fails_against_each_baseline_of_its_precision(recorded, baseline, run):
    replay = diff(recorded / baseline, recorded / run).checks[0]
    assert replay.status == "fail" and "median top-20 KL" in replay.findings[0].message


@settings(max_examples=20)
@given(st.integers(0, 44), st.sampled_from(["prose", "chat", "long"]))
def test_no_one_token_fails_a_run(recorded, position, probe):
    baseline, run = (read_snapshot(recorded / name) for name in ("vllm", "sglang"))
    assert judge(baseline, with_ruined(run, [(probe, position)])).outcome == "pass"


@pytest.mark.parametrize("pair", [("vllm", "sglang"), ("dithered-vllm", "sglang"), ("dithered-fp8-vllm", "fp8-vllm")])
def test_one_ruined_token_in_a_hundred_fails(recorded, pair):
    baseline, run = (read_snapshot(recorded / name) for name in pair)
    places = [
        (probe["id"], at) for probe in run.measurements["replay"].records for at in range(len(probe["likeliest"]))
    ]
    (finding,) = judge(baseline, with_ruined(run, places[::100])).checks[0].findings
    assert "tokens are that far off" in finding.message


def test_a_fault_in_one_short_text_fails_and_is_named(recorded):
    baseline, run, bad = (read_snapshot(recorded / name) for name in ("vllm", "sglang", "bad-attention-2"))
    arrays = bad.measurements["replay"].arrays
    run.measurements["replay"].arrays |= {key: array for key, array in arrays.items() if key.startswith("maths/")}
    (finding,) = judge(baseline, run).checks[0].findings
    assert finding.message.endswith("calls of one size: maths.")


@pytest.fixture
def call(moecheck, monkeypatch):
    scripted.install(monkeypatch)

    def command(name, script, **recipe):
        flags = ["--force"] if name == "record" else ["--keep-going"]
        return moecheck(name, scripted.write_recipe(script, **recipe), "--json", "--baseline", "baseline", *flags)

    return command


def other_stack(script, **changes):
    return replace(script, engine="sglang", **changes)


@pytest.fixture
def record_on_a_server(call, monkeypatch):
    """Which repeats bit for bit."""
    monkeypatch.setattr(scripted.ScriptedEngine, "varied", lambda _: nullcontext("one request at a time"))

    def record(script):
        result = call("record", script, checks=["replay"])
        assert result.code == 0
        return " ".join(result.check("replay")["notes"])

    return record


def test_the_limits_widen_for_a_model_that_rounding_moves_more(call, record_on_a_server):
    sensitive = replace(SERVER, sensitivity=4)
    assert "not measured" in record_on_a_server(replace(sensitive, dithers=False))
    assert call("run", other_stack(sensitive), checks=["replay"]).code == 1
    assert "Rounding alone gives this model" in record_on_a_server(sensitive)
    assert call("run", other_stack(sensitive), checks=["replay"]).code == 0
    assert call("run", other_stack(sensitive, error=0.15), checks=["replay"]).code == 1


def test_the_limits_tighten_for_a_model_that_rounding_moves_less(call, record_on_a_server):
    faulty = other_stack(SERVER, error=0.03)
    record_on_a_server(replace(SERVER, dithers=False))
    unmeasured = call("run", faulty, checks=["replay"])
    assert unmeasured.code == 0 and "lacks this model's response to rounding" in unmeasured.out
    record_on_a_server(SERVER)
    assert [call("run", script, checks=["replay"]).code for script in (other_stack(SERVER), faulty)] == [0, 1]


def test_a_dither_that_moves_nothing_is_no_measurement(record_on_a_server):
    assert "not measured" in record_on_a_server(replace(SERVER, sensitivity=0))


def test_tokens_that_rounding_decides_hide_no_fault_in_the_others(call, record_on_a_server):
    unsteady = replace(SERVER, unsteady_tokens=4)
    record_on_a_server(unsteady)
    healthy = call("run", other_stack(unsteady), checks=["replay"])
    assert healthy.code == 0 and healthy.check("replay")["metrics"]["p99_kl"] > 2
    faulty = call("run", other_stack(unsteady, spike=4), checks=["replay"])
    assert "far off" in faulty.check("replay")["findings"][0]["message"]


def test_the_verdict_tells_an_identical_run_from_one_within_rounding(call):
    call("record", SERVER)
    same, moved, elsewhere = (call("run", each) for each in (SERVER, replace(SERVER, error=0.01), other_stack(SERVER)))
    assert [result.code for result in (same, moved, elsewhere)] == [0, 0, 0]
    for check in ("replay", "golden"):
        assert same.check(check)["metrics"]["identical"] and "identical to the baseline" in same.check(check)["summary"]
        assert not moved.check(check)["metrics"]["identical"]
    assert "within rounding's limits" in moved.check("replay")["summary"]
    assert "something has changed" in moved.out and "something has changed" not in same.out + elsewhere.out
    assert "A fault would have failed if" in elsewhere.out


def test_fp32_on_a_gpu_server_is_presumed_to_be_tf32_where_no_audit_tells(call):
    call("record", Script())
    as_tf32 = Script(engine="vllm", error=3e-3)
    assert call("run", replace(as_tf32, device="cpu")).code == 1
    on_a_gpu = call("run", replace(as_tf32, device="cuda"))
    assert on_a_gpu.code == 0 and "Only one side multiplies in TF32" in on_a_gpu.out
    assert call("run", replace(as_tf32, device="cuda", error=0.03)).code == 1


def test_the_limits_follow_the_tf32_that_the_audit_finds(moecheck, model, baseline):
    flags = ["--model", model(), "--baseline", baseline(), "--only", "audit,replay,golden", "--json"]
    result = moecheck("run", *flags, "--backend", f"{rounding_kernels.__file__}:tf32")
    assert (result.code, result.json["target"]["ran"]["tf32"]) == (0, True)
    assert "TF32" in result.check("replay")["metrics"]["limits"]["median_kl"]["origin"]
    assert "float32" in moecheck("run", *flags).check("replay")["metrics"]["limits"]["median_kl"]["origin"]


def test_record_measures_a_real_models_response(baseline):
    replay, golden = (
        read_snapshot(baseline("mixtral", "--dtype", "bf16")).measurements[name].header.noise["dithered"]
        for name in ("replay", "golden")
    )
    assert 1e-5 < replay["median_kl"] < 0.02 and 1e-5 < golden["median_kl"] < 0.02


@given(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), st.integers(0, 100))
def test_a_dither_moves_values_by_one_step_at_most_and_is_undone(dtype, seed):
    weight = torch.tensor(np.random.default_rng(seed).uniform(0.1, 8, 500)).to(dtype)
    before = weight.clone()
    with pytest.raises(KeyError), dithered([weight], dtype, seed):
        neighbours = [before.nextafter(torch.tensor(end, dtype=dtype)) for end in (0, 9)]
        assert ((weight >= neighbours[0]) & (weight <= neighbours[1])).all()
        assert 0.3 < (weight != before).float().mean() < 0.7
        raise KeyError
    assert torch.equal(weight, before)
