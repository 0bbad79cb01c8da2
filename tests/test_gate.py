"""record, run and diff, from the command line."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from marks import slow_cases
from safetensors.numpy import load_file, save_file

CHECKS = ["--only", "audit,replay,golden"]


@pytest.fixture
def run(moecheck, model, baseline):
    def call(*flags, on="mixtral", recorded=()):
        return moecheck("run", "--model", model(on), "--baseline", baseline(on, *recorded), *CHECKS, *flags)

    return call


@pytest.mark.parametrize("backend", ["grouped_mm", *slow_cases("reference", "eager", "batched_mm")])
@pytest.mark.parametrize("dtype", ["fp32", *slow_cases("bf16")])
def test_every_correct_backend_passes(run, backend, dtype):
    result = run("--backend", backend, "--dtype", dtype, "--json", recorded=("--dtype", dtype))
    assert result.code == 0, result.out
    assert [(check["name"], check["status"]) for check in result.json["checks"]] == [
        ("audit", "pass"),
        ("replay", "pass"),
        ("golden", "pass"),
    ]
    ran = result.json["target"]["ran"]
    assert (ran["backend"], ran["layers_reached"]) == (backend, 3) and ran["calls"] > 0


def test_a_doubled_all_reduce_fails_all_three_and_shows_the_texts(run):
    result = run("--inject", "double-allreduce")
    assert result.code == 1
    for expected in ("FAIL: audit, replay, golden", "scaled x2", "Worst tokens", "candidate", "Soyer", "»"):
        assert expected in result.out


def test_diff_gives_the_runs_verdict_without_torch(run, baseline):
    live = run("--inject", "dead-expert:layer=1,expert=2", "--out", "out", "--json")
    script = (
        "import sys; from moecheck.cli import invoke; invoke(['--help']); print('---');"
        f"code = invoke(['diff', '{baseline()}', 'out', '--json']);"
        "assert not {'torch', 'transformers', 'lm_eval'} & set(sys.modules); sys.exit(40 + code)"
    )
    stored = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert stored.returncode == 41, stored.stderr
    assert json.loads(stored.stdout.split("---\n")[1])["checks"] == live.json["checks"]


def test_a_fault_at_three_tokens_is_seen_in_decoding_alone(run):
    result = run("--only", "replay,golden", "--inject", "scale:factor=1.5,tokens=3", "--json")
    assert result.check("replay")["status"] == "pass"
    assert {
        tuple(finding["token_counts"]) for finding in result.check("golden")["findings"] if "token_counts" in finding
    } == {(3,)}


@pytest.mark.parametrize(
    ("fault", "audit_cause", "cause"),
    [
        ("shared-weight", "wrong shared expert", "layer output changed"),
        *slow_cases(("wrong-scoring", "wrong routing", "routing changed")),
    ],
)
def test_replay_names_the_first_layer_that_departs(run, fault, audit_cause, cause):
    result = run("--inject", f"{fault}:layer=2", "--json", on="deepseek_v3")
    assert [(found["layers"], found["cause"]) for found in result.check("audit")["findings"]] == [([2], audit_cause)]
    first = result.check("replay")["findings"][0]
    assert (first["layers"], first["cause"]) == ([2], cause)


def test_without_a_baseline_decode_is_compared_with_prefill(moecheck, model):
    flags = ["run", "--model", model(), "--only", "replay,golden", "--no-baseline", "--allow-garbled"]
    healthy = moecheck(*flags)
    assert healthy.code == 0 and "No baseline was used" in healthy.out
    broken = moecheck(*flags, "--inject", "scale:factor=1.5,tokens=1", "--json")
    assert broken.code == 1
    assert {"decode differs from prefill", "depends on batch size"} <= set(broken.causes("golden"))


def test_a_run_that_judges_nothing_is_not_a_pass(moecheck, model):
    assert moecheck("run", "--model", model(), "--only", "replay", "--no-baseline").code == 2


@pytest.mark.parametrize("flags", [["--dtype", "bf16"], *slow_cases(["--quant", "int8"], ["--quant", "int4"])])
def test_across_precisions_a_healthy_run_passes_and_a_broken_one_fails(run, flags):
    def statuses(*fault):
        result = run(*flags, *fault, "--only", "replay,golden", "--json")
        return [check["status"] for check in result.json["checks"]]

    assert statuses() == ["pass", "pass"]
    assert statuses("--inject", "routed-scale") == statuses("--inject", "scale:factor=0") == ["fail", "fail"]


def test_other_weights_do_not_pass_as_a_quantization(moecheck, model, baseline, tmp_path):
    other = shutil.copytree(model(), tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    save_file({key: np.roll(tensor, 1, 0) for key, tensor in tensors.items()}, other / "model.safetensors")
    result = moecheck("run", "--model", other, "--quant", "int8", "--baseline", baseline(), *CHECKS, "--json")
    assert [check["status"] for check in result.json["checks"]] == ["pass", "fail", "fail"]


@pytest.mark.slow
def test_across_precisions_the_recipes_budget_replaces_the_default(moecheck, recipe, baseline):
    def int4(**replay):
        return moecheck("run", recipe(replay=replay), "--quant", "int4", "--baseline", baseline(), "--json")

    free = int4()
    assert (free.code, free.check("replay")["status"]) == (0, "pass")
    assert "Across precisions" in free.json["notes"][0]
    loss = free.check("replay")["metrics"]["mean_kl"]
    assert (int4(max_mean_kl=loss * 2).code, int4(max_mean_kl=loss / 4).code) == (0, 1)


@pytest.mark.slow
def test_a_recipe_can_make_a_skipped_check_fail(moecheck, recipe):
    assert moecheck("run", recipe(fail_on_skipped=True), "--no-baseline").code == 1


def test_baselines_are_found_by_model_and_precision(moecheck, recipe):
    path = recipe(checks=["replay"])
    missing = moecheck("run", path)
    assert missing.code == 2 and "moecheck record" in missing.err
    assert moecheck("record", path).code == 0
    assert moecheck("run", path, "--backend", "eager").code == 0
    assert moecheck("run", path, "--quant", "int8", "--json").json["baseline"].endswith("float32-none")
    assert moecheck("record", path, "--quant", "int8").code == 0
    assert moecheck("run", path, "--quant", "int8", "--json").json["baseline"].endswith("float32-int8")


def test_record_overwrites_only_when_forced(moecheck, recipe):
    path = recipe(checks=["replay"])
    assert [moecheck("record", path, *flags).code for flags in ([], [], ["--force"])] == [0, 2, 0]


@pytest.mark.parametrize("check", ["replay", "golden"])
def test_record_refuses_nan_even_when_garbling_is_allowed(moecheck, recipe, tmp_path, check):
    result = moecheck("record", recipe(checks=[check]), "--inject", "nan-expert", "--force", "--baseline", "b")
    assert result.code == 1 and "NaN" in result.out
    assert not (tmp_path / "b").exists()


def test_record_refuses_a_garbled_model_unless_told(moecheck, model, tmp_path):
    flags = ["record", "--model", model(), "--only", "golden", "--baseline", "b"]
    refused = moecheck(*flags)
    assert refused.code == 1 and "--allow-garbled" in refused.out
    assert moecheck(*flags, "--allow-garbled").code == 0
    assert json.loads((tmp_path / "b/manifest.json").read_text())["allow_garbled"] is True


def test_a_broken_backend_cannot_pass_its_error_off_as_noise(moecheck, recipe, kernel):
    result = moecheck("record", recipe(checks=["replay"]), "--backend", kernel("expert_5_dead"), "--json")
    assert (result.code, result.causes("replay")) == (1, ["backends disagree"])


@pytest.mark.slow
def test_users_prompts_have_expectations(moecheck, recipe):
    def with_prompt(**fields):
        golden = {"builtin_prompts": False, "prompts": [{"id": "mine", "prompt": "One, two,", **fields}]}
        return moecheck("run", recipe(checks=["golden"], golden=golden), "--no-baseline", "--json")

    reply = with_prompt().check("golden")["texts"][0]["text"]
    assert with_prompt(contains=reply[:5], regex=".").code == 0
    for unmet in ({"contains": "no such words"}, {"regex": r"^\d{30}$"}):
        assert with_prompt(**unmet).causes("golden") == ["expectation not met"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"golden": {"max_tokens": 9}}, "max_tokens was 20 and is now 9"),
        ({"golden": {"prompts": [{"id": "extra", "prompt": "x"}]}}, "extra"),
        ({"chat_template_args": {"thinking": True}}, "chat template"),
        ({"replay": {"probes": "full"}}, "probes was quick"),
        ({"tasks": {"rouge": {"data": "builtin"}}}, "no finished 'rouge'"),
    ],
)
def test_a_changed_protocol_is_incomparable(moecheck, recipe, baseline, change, named):
    result = moecheck("run", recipe(**change), "--baseline", baseline(), "--json")
    assert (result.code, result.json["verdict"]) == (2, "error")
    assert named in result.err and "loading" not in result.err


def test_another_tokenizer_or_model_is_incomparable(moecheck, model, baseline, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(model(), tmp_path / "edited"))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "edited")
    for folder, named in ((tmp_path / "edited", "tokenizer was"), (model("qwen3_moe"), "another model")):
        result = moecheck("run", "--model", folder, "--baseline", baseline(), *CHECKS)
        assert result.code == 2 and named in result.err


def test_the_chat_templates_date_is_pinned(engine):
    assert engine().tokenizer.render_chat([{"role": "user", "content": "hi"}], {}).startswith("2025-01-15")


def test_a_run_with_nan_cannot_serve_as_a_baseline(moecheck, run, baseline):
    run("--inject", "nan-expert", "--keep-going", "--out", "nan")
    result = moecheck("diff", "nan", baseline())
    assert result.code == 2 and "NaN" in result.err


@pytest.mark.slow
def test_a_failure_outranks_a_later_crash(run, monkeypatch):
    monkeypatch.setattr("moecheck.engines.transformers.engine.decode_plainly", lambda *_: 1 / 0)
    assert run().code == 125
    result = run("--inject", "double-allreduce", "--json")
    assert (result.code, result.check("golden")["status"]) == (1, "error")
