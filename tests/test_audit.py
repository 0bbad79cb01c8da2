import shutil
import subprocess
import sys

import pytest
from marks import slow_cases, slow_except

from moecheck.auditor.audit import audit as run_audit
from moecheck.auditor.calls import token_counts
from moecheck.auditor.report import AuditOptions
from moecheck.engines.auditing import AuditRequest
from moecheck.engines.protocol import ScoreRequest

FOUR = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]


@pytest.fixture
def audit(moecheck, model):
    return lambda *flags, on="mixtral": moecheck("audit", "--model", model(on), "--json", *flags)


def only_finding(result):
    assert result.code == 1, result.err
    (finding,) = result.check("audit")["findings"]
    return finding


@pytest.mark.parametrize("architecture", slow_except(["deepseek_v3"], FOUR))
@pytest.mark.parametrize("precision", [["--quant", "nvfp4"], *slow_cases(["--dtype", "bf16"], ["--quant", "int8"])])
def test_small_faults_stand_out_from_a_precisions_noise(audit, small_calls, architecture, precision):
    precision = [small_calls, *precision]
    assert audit(*precision, on=architecture).code == 0
    for fault, cause in (("dead-expert", "expert dead"), ("scale", "scaled x1.03")):
        finding = only_finding(audit(*precision, "--inject", f"{fault}:layer=2,expert=6", on=architecture))
        assert (finding["layers"], finding["experts"], finding["cause"]) == ([2], [6], cause)


@pytest.mark.parametrize("seed", slow_except([5], range(20)))
def test_healthy_bf16_raises_no_alarm(audit, small_calls, seed):
    backend = ["eager", "grouped_mm", "batched_mm", "reference"][seed // 5]
    sizes = [small_calls] if seed % 5 else []
    result = audit(*sizes, "--dtype", "bf16", "--backend", backend, "--seed", seed, on=FOUR[seed % 4])
    assert result.code == 0, result.out


@pytest.mark.parametrize("quant", ["fp8-block", *slow_cases("int4", "fp8", "mxfp4")])
@pytest.mark.parametrize("dtype", ["bf16", *slow_cases("fp32", "fp16")])
def test_a_formats_own_loss_is_no_finding(audit, small_calls, quant, dtype):
    result = audit(small_calls, "--quant", quant, "--dtype", dtype, "--layers", "1", on="gpt_oss")
    assert result.code == 0, result.out
    assert result.json["target"]["ran"]["quantization"] == "simulated"


@pytest.mark.parametrize("architecture", slow_except(["mixtral", "gpt_oss"], FOUR))
@pytest.mark.parametrize(
    ("name", "cause", "experts"),
    [
        ("expert_5_dead", "expert dead", [5]),
        ("expert_2_hot", "scaled x1.03", [2]),
        ("experts_1_and_6_swapped", "experts swapped", [1, 6]),
    ],
)
def test_users_kernels_are_explained_on_every_architecture(
    audit, small_calls, kernel, architecture, name, cause, experts
):
    result = audit(small_calls, "--backend", kernel(name), on=architecture)
    finding = only_finding(result)
    assert (finding["cause"], finding["experts"]) == (cause, experts)
    assert finding["layers"] == result.json["target"]["ran"]["moe_layers"]


@pytest.mark.parametrize(
    ("name", "cause", "token_counts"),
    [
        ("relu", "wrong activation", None),
        ("rounds_its_input", "low precision", None),
        ("weights_squared", "router weight misplaced", None),
        ("expert_3_halved_at_7_tokens", "scaled x0.5", [7]),
        ("last_partial_tile_skipped", "rows dropped", [n for n in token_counts(2, [], None) if n > 64 and n % 64]),
        ("columns_reversed", "unexplained", None),
        ("jitter", "not repeatable", None),
        ("overwrites_its_input", "inputs changed", None),
        ("raises_at_13_tokens", "kernel raises", [13]),
        ("returns_nothing", "kernel raises", None),
        ("exits_with_success", "kernel raises", None),
    ],
)
def test_the_cause_and_the_occasion_are_named(audit, kernel, name, cause, token_counts):
    finding = only_finding(audit("--backend", kernel(name), "--layers", "0,1"))
    assert (finding["cause"], finding.get("token_counts")) == (cause, token_counts)


def test_dropped_biases_are_named(audit, kernel):
    assert only_finding(audit("--backend", kernel("without_biases"), on="gpt_oss"))["cause"] == "bias dropped"


def test_an_uncleared_accumulator_is_stale_rows(audit, kernel):
    assert set(audit("--backend", kernel("accumulator_not_cleared")).causes("audit")) == {"stale rows"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("unquantized", "left unquantized"),
        ("shifted-scales", "wrong scales"),
        *slow_cases(("shared-scale", "wrong scales"), ("zero-scale", "expert dead"), ("infinite-scale", "non-finite")),
    ],
)
@pytest.mark.parametrize("quant", ["int8", *slow_cases("nvfp4")])
def test_loaded_weights_are_held_against_the_checkpoint(audit, fault, cause, quant):
    finding = only_finding(audit("--quant", quant, "--inject", f"{fault}:layer=1,expert=4", on="qwen3_moe"))
    assert (finding["layers"], finding["experts"], finding["cause"]) == ([1], [4], cause)
    assert "loaded weights" in finding["message"]


def test_a_fault_at_one_size_is_traced_to_all_layers_of_a_deep_model(moecheck, model):
    deep = model("mixtral", num_hidden_layers=6)
    finding = only_finding(moecheck("audit", "--model", deep, "--inject", "wrong-at-counts:tokens=11+33", "--json"))
    assert (finding["layers"], finding["token_counts"]) == (list(range(6)), [11, 33])


def test_layers_are_numbered_as_in_the_checkpoint(audit):
    result = audit("--layers", "2", "--inject", "dead-expert:layer=2,expert=3", on="deepseek_v3")
    assert (only_finding(result)["layers"], result.check("audit")["metrics"]["layers"]) == ([2], 1)
    dense = audit("--layers", "0", on="deepseek_v3")
    assert dense.code == 2 and "no MoE layer" in dense.err


@pytest.mark.slow
def test_the_saved_call_fails_with_the_broken_kernel_and_passes_with_a_sound_one(audit, kernel, tmp_path):
    assert audit("--backend", kernel("expert_3_halved_at_7_tokens"), "--out", "found", on="gpt_oss").code == 1
    script = [sys.executable, tmp_path / "found/reproduce.py"]
    broken = subprocess.run([*script, kernel("expert_3_halved_at_7_tokens")], capture_output=True, text=True)
    assert broken.returncode == 1 and "7 tokens: worst row is off by" in broken.stdout, broken.stderr
    assert subprocess.run([*script, kernel("sound")]).returncode == 0


def test_a_cause_is_told_once_and_before_the_verdict(audit):
    result = audit("--inject", "dead-expert:layer=1-2,expert=3")
    assert [line for line in result.err.splitlines() if "dead" in line] == [
        "audit: FAIL, expert dead in layer 1, expert 3"
    ]


def test_nan_from_outside_the_experts_is_no_pass(moecheck, model, tmp_path):
    from safetensors.torch import load_file, save_file

    weights = shutil.copytree(model(), tmp_path / "copy") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = float("nan")
    save_file(tensors, weights)
    finding = only_finding(moecheck("audit", "--model", "copy", "--json"))
    assert (finding["layers"], finding["cause"]) == ([1], "non-finite")


def test_a_second_audit_on_one_engine_is_as_thorough_as_the_first(engine):
    local, batches = engine(), [[ScoreRequest(list(range(1, 30)))]]

    def coverage():
        with local.audited_layers(AuditRequest(batches)) as layers:
            return run_audit(layers, AuditOptions(max_tokens=64)).coverage

    first, second = coverage(), coverage()
    assert first == second and first.real_rows == 3 * 29
