"""No comparison is switched off in silence: other precisions, flat models, caps and routing, on the scripted engine."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import scripted
from scripted import Script

from moecheck.checks.registry import read_snapshot
from moecheck.store.folder import write_snapshot

FP32, BF16 = Script(), Script(dtype="bfloat16")
VLLM = Script(engine="vllm", dtype="bfloat16")
FLAT = Script(spread=0.2)
MANY_TOKENS = {"checks": ["replay"], "replay": {"probes": "full"}}
BASELINES = Path("baselines/model/recipe")


@pytest.fixture
def call(moecheck, monkeypatch):
    scripted.install(monkeypatch)

    def command(name, script, *flags, **recipe):
        return moecheck(name, scripted.write_recipe(script, **recipe), "--json", *flags)

    return command


@pytest.fixture
def record(call):
    def recorded(script, folder="baseline"):
        result = call("record", script, *(["--baseline", folder] if folder else []))
        assert result.code == 0, result.out
        return Path(result.json["snapshot"])

    return recorded


@pytest.fixture
def run(call):
    def against_baseline(script, *flags, **recipe):
        flags = ("--baseline", "baseline", "--keep-going", "--out", "run", *flags)
        return call("run", replace(script, backend="second"), *flags, **recipe)

    return against_baseline


def statuses(result):
    return [check["status"] for check in result.json["checks"]]


def limit(result, check, statistic):
    return result.check(check)["metrics"]["limits"][statistic]


def change_noise(change):
    snapshot = read_snapshot(Path("baseline"))
    for measurement in snapshot.measurements.values():
        change(measurement.header.noise)
    write_snapshot(snapshot, Path("baseline"))


@pytest.mark.parametrize("spread", [3.0, 0.2], ids=["peaked", "flat"])
@pytest.mark.parametrize(
    ("baseline", "candidate", "origin"),
    [
        (FP32, VLLM, "bfloat16 default"),
        (VLLM, FP32, "bfloat16 default"),
        (VLLM, replace(VLLM, kv_cache="fp8"), "8-bit activations default"),
        (FP32, Script(quant="int8"), "ceiling for int8"),
        (FP32, Script(quant="int4"), "ceiling for int4"),
        (Script(quant="int4"), Script(quant="int8"), "ceiling for int4"),
        (FP32, replace(VLLM, quant="nvfp4", activations="nvfp4"), "ceiling for 4-bit activations"),
        (Script(quant="fp8"), replace(VLLM, quant="fp8", activations="fp8"), "ceiling for 8-bit activations"),
        (replace(BF16, quant="int4"), replace(VLLM, quant="int4"), "ceiling for int4"),
    ],
)
def test_another_precision_is_gated(record, run, baseline, candidate, origin, spread):
    record(replace(baseline, spread=spread))
    healthy = run(replace(candidate, spread=spread))
    assert statuses(healthy) == ["pass", "pass"], healthy.out
    assert origin in limit(healthy, "replay", "mean_kl" if "ceiling" in origin else "median_kl")["origin"]
    broken = run(replace(candidate, spread=spread, error=10))
    assert (broken.code, statuses(broken)) == (1, ["fail", "fail"])
    assert broken.causes("golden") == ["differs from baseline"]


def test_weights_that_two_servers_quantize_at_load_count_as_differing(record, run):
    record(replace(VLLM, quant="fp8", activations="fp8"))
    result = run(replace(VLLM, engine="sglang", quant="fp8", activations="fp8"))
    assert result.code == 0 and "the weights differ" in limit(result, "replay", "median_kl")["origin"]


def test_one_checkpoint_on_two_engines_keeps_its_dtypes_limits(record, run):
    record(replace(BF16, quant="int4", is_checkpoint=True))
    served = replace(VLLM, quant="int4", is_checkpoint=True)
    assert (run(served).code, run(replace(served, error=0.12)).code) == (0, 1)


@pytest.mark.parametrize(("quant", "ceiling"), [("Q4_K_M", 0.5), ("Q6_K", 0.1), ("awq", 0.1), ("e4m3", 0.1)])
def test_an_unknown_format_goes_by_its_width_or_else_gets_the_strictest_ceiling(record, run, quant, ceiling):
    record(VLLM)
    found = limit(run(replace(VLLM, quant=quant, is_checkpoint=True)), "replay", "mean_kl")
    assert found["value"] == ceiling and "unknown format" in found["origin"]


def test_a_recipe_moves_the_ceiling_of_replay_and_golden(record, run):
    record(FP32)
    lossy = Script(quant="int8", error=0.35)
    assert run(lossy).code == 1
    assert statuses(run(lossy, replay={"max_mean_kl": 1.0})) == ["pass", "pass"]
    assert statuses(run(Script(quant="int4"), replay={"max_mean_kl": 0.001})) == ["fail", "fail"]
    assert statuses(run(replace(lossy, error=10), replay={"max_mean_kl": 1000})) == ["fail", "fail"]


def test_the_nearest_baseline_is_found_and_accept_leaves_it_alone(moecheck, call, record):
    w8a8 = Script(quant="int8", is_checkpoint=True)
    served = replace(w8a8, engine="vllm", dtype="bfloat16", activations="int8")
    record(BF16, None)
    nearest = record(w8a8, None)
    result = call("run", served, "--out", "run")
    assert (result.code, result.json["baseline"]) == (0, str(nearest))
    assert "takes the nearest" in result.json["notes"][0]
    assert call("run", replace(served, error=10)).code == 1
    assert moecheck("accept", "run", "--json").json["baseline"] == str(BASELINES / "bfloat16-int8-act-int8")
    assert not read_snapshot(nearest).manifest.accepted


def test_the_nearest_baseline_is_the_one_that_widens_the_limits_least(call, record):
    record(replace(VLLM, kv_cache="fp8"), None)
    record(replace(VLLM, dtype="float16"), None)
    finest = record(FP32, None)
    assert call("run", VLLM).json["baseline"] == str(finest)


def test_no_first_edition_other_backend_or_other_format_is_taken_as_the_nearest(call, record):
    for name in ("float32-none.first", "float32-none@transformers-other"):
        record(FP32, BASELINES / name)
    record(Script(quant="int4"), None)
    missing = call("run", BF16)
    assert missing.code == 2 and f"another format: {BASELINES / 'float32-int4'}." in missing.err


@pytest.mark.parametrize("is_old", [False, True], ids=["new baseline", "old baseline"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_flat_model_is_judged_by_its_top_tokens(record, run, dtype, is_old):
    flat = replace(FLAT, dtype=dtype, spread=0.02)
    record(flat)
    if is_old:
        change_noise(lambda noise: noise.pop("top_changed", None))
    healthy, broken = run(flat), run(replace(flat, error=10), replay={"max_mean_kl": 0.01})
    assert (statuses(healthy), statuses(broken)) == (["pass", "pass"], ["fail", "fail"])
    assert broken.check("replay")["metrics"]["mean_kl"] < 2e-4
    for check, top_k in (("replay", 20), ("golden", 10)):
        assert f"top-{top_k} KL" in healthy.check(check)["summary"]
        assert any(f"top-{top_k} lists hold only" in note for note in healthy.check(check)["notes"])


def test_a_change_outside_the_lists_is_seen_in_the_chosen_tokens(record, run):
    record(FP32)
    assert not any("lists hold only" in note for note in run(FP32).check("replay")["notes"])
    replay = run(Script(tail_error=1.0)).check("replay")
    assert replay["metrics"]["mean_kl"] < 1e-6 and "chosen tokens" in replay["findings"][0]["message"]


def test_an_old_baseline_with_one_large_noise_value_judges_under_the_cap(record, run):
    peaked = replace(BF16, spread=12)
    record(peaked)
    change_noise(lambda noise: noise.update(p99_kl=4.5, tie=4.5))
    healthy = run(peaked)
    assert healthy.code == 0
    assert (limit(healthy, "replay", "tail_kl")["value"], limit(healthy, "golden", "tie")["value"]) == (6, 5)
    assert "cap" in limit(healthy, "replay", "tail_kl")["origin"]


def test_noise_cannot_lift_a_limit_over_a_fault(call, run):
    call("record", FP32, "--baseline", "baseline", **MANY_TOKENS)
    change_noise(lambda noise: noise.update(tail_kl=5.0))
    assert (run(FP32, **MANY_TOKENS).code, run(Script(spike=8), **MANY_TOKENS).code) == (0, 1)


def test_record_does_not_store_ruined_tokens_as_noise(call):
    refused = call("record", Script(noisy_spike=8), **MANY_TOKENS)
    assert (refused.code, refused.causes("replay")) == (1, ["backends disagree"])
    assert call("record", Script(noisy_spike=1), **MANY_TOKENS).code == 0


def test_as_noise_does_not_take_ruined_tokens(moecheck, call):
    call("record", FP32, **MANY_TOKENS)
    assert call("run", Script(spike=8), "--keep-going", "--out", "run", **MANY_TOKENS).code == 1
    refused = moecheck("accept", "--as-noise", "run", "--force", "--reason", "meant")
    assert refused.code == 2 and "the tail KL is" in refused.err
    assert call("run", Script(spike=1.5), "--keep-going", "--out", "run", **MANY_TOKENS).code == 1
    assert moecheck("accept", "--as-noise", "run").code == 0


def test_a_baseline_that_is_far_from_the_reference_excuses_no_run(record, run):
    record(FP32, "reference")
    record(BF16)
    assert run(BF16, "--reference", "reference").code == 0
    shutil.rmtree("baseline")
    record(replace(BF16, error=10))
    assert statuses(run(replace(BF16, error=10), "--reference", "reference")) == ["fail", "fail"]


@pytest.mark.parametrize("noise", ["measured", "none", "large", "of fp32"])
def test_a_wrong_last_expert_fails_and_its_layer_is_named(record, run, noise):
    record(FP32 if noise == "of fp32" else BF16)
    if noise == "none":
        change_noise(dict.clear)
    if noise == "large":
        change_noise(lambda noise: noise.get("layers", {}).update(rerouted=[0.5] * scripted.LAYERS))
    assert run(BF16).code == 0
    (finding,) = run(replace(BF16, misrouted=(3,))).check("replay")["findings"]
    assert (finding["cause"], finding["layers"]) == ("routing changed", [3])


def test_a_few_wrong_experts_in_every_layer_fail_by_their_direction(record, run):
    record(BF16)
    result = run(replace(BF16, misrouted=tuple(range(scripted.LAYERS)), misrouted_share=0.08))
    (finding,) = result.check("replay")["findings"]
    assert finding["cause"] == "routing changed" and "expert 0 gains" in finding["message"]


def test_as_noise_does_not_take_changed_routing(moecheck, record, run):
    record(BF16)
    run(replace(BF16, misrouted=(3,)))
    refused = moecheck("accept", "--as-noise", "run")
    assert refused.code == 2 and "reroutes" in refused.err


def test_golden_with_nothing_to_compare_is_no_pass(call):
    server = Script(engine="llamacpp")
    alone = {"checks": ["golden"], "golden": {"batch_sizes": [2]}}
    blind = call("run", server, "--no-baseline", **alone)
    assert blind.code == 2 and "No logprobs were compared" in blind.err
    assert call("run", server, "--no-baseline", checks=["golden"]).code == 0
    assert (call("record", server, **alone).code, call("run", server, **alone).code) == (0, 0)


def test_a_servers_notes_are_printed(call):
    note = "This version is newer than any that was checked."
    assert note in call("run", replace(VLLM, notes=(note,)), "--no-baseline").json["notes"]


def test_a_check_that_is_interrupted_keeps_what_it_had_found(moecheck, call, record, run):
    record(FP32)
    raising = Script(crash=("decode", "kernel"), crash_after=1)
    assert run(raising, checks=["golden"]).causes("golden") == ["kernel raises"]
    both = ["kernel raises", "differs from baseline"]
    assert run(replace(raising, error=10), checks=["golden"]).causes("golden") == both
    assert moecheck("diff", "baseline", "run", "--json").causes("golden") == both
    assert call("record", FP32, "--baseline", "other", checks=["replay"]).code == 0
    assert moecheck("diff", "other", "run", "--json").causes("golden") == ["kernel raises"]


def test_a_baseline_stored_under_a_servers_own_spelling_is_found(call, record):
    served = replace(VLLM, quant="nvfp4", kv_cache="fp8", is_checkpoint=True)
    record(replace(served, kv_cache=None), None)
    snapshot = read_snapshot(record(served, "elsewhere"))
    snapshot.manifest.ran = snapshot.manifest.ran.model_copy(update={"quant": "modelopt_fp4", "kv_cache": "fp8_e4m3"})
    old = BASELINES / "bfloat16-modelopt_fp4-kv-fp8_e4m3"
    write_snapshot(snapshot, old)
    result = call("run", served)
    assert (result.code, result.json["baseline"]) == (0, str(old))
