import pytest

# What the audit, or else replay, must call each fault.
CAUSES = {
    "wrong-scoring": "wrong routing",
    "renormalise": "wrong routing",
    "router-bf16": "router in low precision",
    "drop-last-slot": "rows dropped",
    "wrong-at-counts": "unexplained",
    "zero-small-batch": "rows dropped",
    "chunk-dropped": "rows dropped",
    "crowded-expert": "rows dropped",
    "double-allreduce": "scaled x2",
    "missing-allreduce": "expert dead",
    "double-shared": "wrong shared expert",
    "routed-scale": "scaled x2.5",
    "scale": "scaled x1.03",
    "stale-rows": "stale rows",
    "race": "not repeatable",
    "wrong-activation": "wrong activation",
    "no-clamp": "wrong activation",
    "dead-expert": "expert dead",
    "nan-expert": "non-finite",
    "zero-scale": "expert dead",
    "infinite-scale": "non-finite",
    "expert-map": "experts swapped",
    "swapped-experts": "experts swapped",
    "shared-weight": "wrong shared expert",
    "gate-up-swapped": "gate and up swapped",
    "wrong-layout": "wrong weight layout",
    "weight-on-input": "router weight misplaced",
}
ONLY_FOR = {"no-clamp": "gpt_oss", "shared-weight": "deepseek_v3", "double-shared": "deepseek_v3"}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_every_fault_is_caught_and_named_and_no_harmless_change_is(moecheck, model, architecture):
    result = moecheck("selftest", "--model", model(architecture), "--json")
    changes = {change["name"].partition(":")[0]: change for change in result.json["changes"]}
    assert {
        name for name, change in changes.items() if change["result"] in ("MISSED", "MISPLACED", "FALSE ALARM")
    } == set()
    assert result.code == 0
    assert sum(change["result"] == "quiet" for change in changes.values()) == 5
    assert changes["fallback"]["seen_by"] == ["ran"]

    expected = {name: cause for name, cause in CAUSES.items() if ONLY_FOR.get(name, architecture) == architecture}
    findings = {name: [f for check in changes[name]["checks"] for f in check["findings"]] for name in expected}
    assert {name: found[0].get("cause") for name, found in findings.items()} == expected
    assert all(changes[name]["result"] == "not applicable" for name in CAUSES.keys() - expected.keys())


@pytest.mark.slow
def test_faults_of_a_quantizer_apply_under_quantization(moecheck, model):
    faults = "unquantized,shared-scale,shifted-scales,dropped-global-scale,harmless"
    result = moecheck("selftest", "--model", model("qwen3_moe"), "--quant", "nvfp4", "--faults", faults)
    assert result.code == 0 and "5 quiet, 4 caught" in result.out


def test_a_miss_fails_the_selftest(moecheck, model):
    result = moecheck("selftest", "--model", model(), "--only", "golden", "--faults", "router-bf16")
    assert result.code == 1 and "MISSED" in result.out
