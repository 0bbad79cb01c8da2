"""Over engines, precisions, skips and crashes: exit 0 means that something could have failed, and nothing did."""

from dataclasses import replace

import pytest
import scripted
from hypothesis import event, example, given, settings
from hypothesis import strategies as st
from marks import slow_cases
from scripted import Script

SCRIPTS = st.builds(
    Script,
    engine=st.sampled_from(["transformers", "vllm", "llamacpp"]),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
    quant=st.sampled_from(["none", "none", "int8", "fp8", "nvfp4", "int4"]),
    activations=st.sampled_from([None, None, None, "fp8", "nvfp4"]),
    kv_cache=st.sampled_from([None, None, "fp8"]),
    is_checkpoint=st.booleans(),
)
FAULTS = [{"error": 0.03}, {"error": 0.2}, {"error": 1.0}, {"spike": 6.0}, {"misrouted": (2,)}]
CRASHES = [{"crash": (step, kind)} for step in ("score", "decode") for kind in scripted.CRASHES]
MISHAPS = st.sampled_from([{}] * 8 + FAULTS + CRASHES)
CHECKS = [["audit", "replay", "golden"], ["replay", "golden"], ["golden"], ["replay"], ["audit", "replay"], ["audit"]]
CHECKS += [["gsm8k"], ["replay", "gsm8k"]]  # no script gets an answer right, so this task has nothing to lose
TASKS = {"gsm8k": {"data": "builtin", "limit": 8, "shots": 0, "max_tokens": 3}}
ONE_PROMPT = {"builtin_prompts": False, "prompts": [{"prompt": "One, two,"}]}
RECIPES = st.fixed_dictionaries(
    {
        "checks": st.sampled_from(CHECKS),
        "tasks": st.just(TASKS),
        "golden": st.sampled_from([{}, {"batch_sizes": [2]}, ONE_PROMPT, ONE_PROMPT | {"batch_sizes": [1]}]),
        "replay": st.sampled_from([{}, {}, {"max_mean_kl": 0.01}, {"max_mean_kl": 1000}]),
    }
)
BLIND_GOLDEN = {"checks": ["golden"], "golden": ONE_PROMPT | {"batch_sizes": [1]}}


def figures_with_limits(check):
    metrics = check["metrics"]
    if check["name"].startswith("replay"):
        compared = [(metrics, metrics.get("limits", {}))]
    else:
        limits = {"baseline": "limits", "prefill": "own_limits", "batch": "own_limits"}
        compared = [
            (metrics[f"against_{name}"], metrics[key]) for name, key in limits.items() if f"against_{name}" in metrics
        ]
    return [(figures[name], limit["value"]) for figures, limits in compared for name, limit in limits.items()]


@pytest.fixture
def call(moecheck, monkeypatch):
    scripted.install(monkeypatch)

    def command(name, script, recipe, *flags):
        return moecheck(name, scripted.write_recipe(script, **recipe), "--json", *flags)

    return command


@pytest.mark.parametrize("examples", [15, *slow_cases(120)])
def test_exit_0_needs_evidence(call, tmp_path_factory, examples):
    @settings(max_examples=examples)
    @given(
        baseline=st.sampled_from(["same", "none"]) | SCRIPTS,
        candidate=SCRIPTS,
        spread=st.sampled_from([3.0, 0.2]),
        mishap=MISHAPS,
        recipe=RECIPES,
        flags=st.sampled_from([(), ("--keep-going",)]),
    )
    @example("none", Script(engine="llamacpp"), 3.0, {}, BLIND_GOLDEN, ())
    @example("same", Script(engine="llamacpp", dtype="bfloat16"), 0.2, {}, BLIND_GOLDEN, ())
    @example(Script(), Script(engine="llamacpp", quant="int4"), 0.2, {}, {"checks": ["replay", "golden"]}, ())
    def check(baseline, candidate, spread, mishap, recipe, flags):
        check_evidence(call, tmp_path_factory.mktemp("case"), baseline, candidate, spread, mishap, recipe, flags)

    check()


def _skips_what_was_recorded(checks, recorded):
    skipped = {check["name"] for check in checks if check["status"] == "skipped"} - {"audit"}
    return any(check["name"] in skipped and check["status"] == "pass" for check in recorded.json["checks"])


def check_evidence(call, folder, baseline, candidate, spread, mishap, recipe, flags):
    against = ["--no-baseline"]
    if baseline != "none":
        against = ["--baseline", folder / "baseline"]
        trusted = candidate if baseline == "same" else baseline
        recorded = call("record", replace(trusted, spread=spread), recipe, *against)
        assert recorded.code == 0 or "No check could be judged" in recorded.err, recorded.out
    candidate = replace(candidate, spread=spread, backend="second", **mishap)

    result = call("run", candidate, recipe, *against, "--out", folder / "run", *flags)
    event(f"exit {result.code}")
    if not mishap and not recipe.get("replay"):
        lacks_replay = result.code == 125 and "the baseline has it" in result.check("replay")["summary"]
        assert result.code in (0, 2) or lacks_replay, result.out
    if result.code != 0:
        return
    checks = result.json["checks"]
    assert {check["status"] for check in checks} <= {"pass", "skipped"}
    assert baseline == "none" or not _skips_what_was_recorded(checks, recorded)
    assert any(check["status"] == "pass" and check["could_fail"] for check in checks)
    gated = [pair for check in checks if check["status"] == "pass" for pair in figures_with_limits(check)]
    assert all(figure <= limit for figure, limit in gated)
    # Whatever the checks say of themselves, a broken model fails in their place.
    broken = replace(candidate, ruined=True)
    if not gated:  # a task alone, with garbling allowed and no score to lose
        assert "only NaN could have failed" in result.out
        broken = replace(candidate, writes_nan=True)
    assert call("run", broken, recipe, *against, "--out", folder / "run", *flags).code == 1


def test_a_sampler_that_is_not_greedy_fails(call):
    recipe = {"checks": ["golden"]}
    assert call("run", Script(), recipe, "--no-baseline").code == 0
    assert call("run", Script(second_best=True), recipe, "--no-baseline").causes("golden") == ["not greedy"]
