"""Kernels as servers have them, at the sizes that servers use."""

import subprocess
import sys
from pathlib import Path

import outliers
import pytest
from marks import slow_cases

KERNELS = Path(__file__).with_name("serving_kernels.py")


@pytest.fixture
def audit(moecheck, model):
    def call(name, *flags, on="qwen3_moe"):
        return moecheck(
            "audit", "--model", model(on), "--backend", f"{KERNELS}:{name}", "--layers", "1", "--json", *flags
        )

    return call


def only_finding(result):
    assert result.code == 1, result.out
    (finding,) = result.check("audit")["findings"]
    return finding


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("monolithic", "deepseek_v3"), *slow_cases(("repacked", "deepseek_v3"), ("repacks_unannounced", "mixtral"))],
)
def test_a_kernel_may_repack_work_in_place_and_route(moecheck, model, baseline, name, architecture):
    target = ["--model", model(architecture), "--backend", f"{KERNELS}:{name}", "--only", "audit,replay", "--json"]
    result = moecheck("run", *target, "--baseline", baseline(architecture))
    assert result.code == 0, result.out
    assert moecheck("record", *target, "--only", "replay").code == 0  # its noise is against the weights as loaded


@pytest.mark.parametrize("architecture", ["deepseek_v3", *slow_cases("qwen2_moe")])
def test_a_kernel_that_takes_logits_shows_one_percent_in_bf16(audit, architecture):
    assert audit("monolithic", "--dtype", "bf16", on=architecture).code == 0
    finding = only_finding(
        audit("monolithic", "--dtype", "bf16", "--inject", "scale:expert=2,factor=1.01", on=architecture)
    )
    assert (finding["cause"], finding["experts"]) == ("scaled x1.01", [2])


@pytest.mark.parametrize(
    ("name", "cause", "experts", "words"),
    [
        ("repacked_wrongly", "expert dead", [3], ""),
        ("padding_spoils_a_shared_scale", "non-finite", None, "with padding rows"),
        ("monolithic_always_renormalising", "wrong routing", None, "are renormalised"),
        ("keeps_one_weight_an_expert", "router weight misplaced", None, "names one expert twice"),
        ("wrong_past_4096", "rows repeated", None, "from row 4096 on"),
        ("each_expert_has_its_own_gain", "experts scaled", None, "from x1.2 to x1.9"),
        ("weights_left_unsorted", "router weights not permuted", None, ""),
        ("last_8_inputs_skipped", "inputs dropped", None, "the last 8 of the first matrix's 64"),
        ("expert_6_gives_nan", "non-finite", [6], ""),
        ("one_tile_is_garbage", "unexplained", None, "columns 16-31 are wrong in rows 32-47"),
        *slow_cases(
            ("expert_holds_2000_rows", "rows dropped", None, "when one expert has"),
            ("overflows_in_long_prefills", "rows dropped", None, "on large inputs"),
            ("counts_slots_in_int16", "rows dropped", None, "above 32,768 rows of tokens times top-k"),
        ),
    ],
)
def test_the_fault_is_named(audit, name, cause, experts, words):
    finding = only_finding(audit(name))
    assert (finding["cause"], finding.get("experts")) == (cause, experts) and words in finding["message"], finding


def test_one_dropped_bias_is_named(audit):
    finding = only_finding(audit("second_bias_dropped", on="gpt_oss"))
    assert finding["cause"] == "bias dropped" and "second matrix's" in finding["message"]


@pytest.mark.parametrize("count", [23, 360])
def test_a_fault_at_one_size_is_found(audit, count):
    assert only_finding(audit(f"wrong_at_{count}"))["token_counts"] == [count]


def test_tokens_adds_a_size(audit):
    assert audit("wrong_at_3000").code == 0
    assert only_finding(audit("wrong_at_3000", "--tokens", "2999,3000"))["token_counts"] == [3000]


def test_each_of_128_experts_is_reached_at_one_token(moecheck, tmp_path):
    folder = outliers.save("qwen3_moe", tmp_path / "model", "outputs")
    finding = only_finding(
        moecheck("audit", "--model", folder, "--backend", f"{KERNELS}:drops_expert_77_in_decode", "--json")
    )
    assert (finding["cause"], finding["experts"], finding["token_counts"]) == ("expert dead", [77], [1])


def test_a_pass_says_what_it_covered_and_what_it_did_not(audit):
    check = audit("has_room_for_2048_tokens", "--dtype", "bf16", on="deepseek_v3").check("audit")
    metrics, notes = check["metrics"], " ".join(check["notes"])
    assert (check["status"], metrics["largest_call"], metrics["rounding"]) == ("pass", 1031, ["plain bf16"])
    assert metrics["parts"] == ["experts", "router", "routed scale", "shared expert"]
    assert "One expert off by 1% would have shown" in notes and "the block at 4099, 8191" in notes
    assert {gap["reason"] for gap in check["gaps"] if gap["token_counts"]} == {"the kernel ran out of memory"}


def test_a_recipe_sets_the_largest_call(moecheck, recipe):
    result = moecheck(
        "audit", recipe(audit={"max_tokens": 40}), "--backend", f"{KERNELS}:wrong_at_360", "--layers", "0", "--json"
    )
    assert (result.code, result.check("audit")["metrics"]["largest_call"]) == (0, 40)


def test_tolerance_replaces_the_floor(moecheck, model, kernel):
    flags = ["audit", "--model", model(), "--layers", "0", "--backend", kernel("rounds_its_input")]
    assert (moecheck(*flags).code, moecheck(*flags, "--tolerance", "0.03").code) == (1, 0)


@pytest.mark.slow
def test_a_compiled_kernel_stays_compiled(moecheck, recipe):
    flags = ["--backend", f"{KERNELS}:wrong_only_when_compiled", "--layers", "0", "--json"]
    finding = only_finding(moecheck("audit", recipe(audit={"max_tokens": 24}), *flags))
    assert (finding["cause"], finding["token_counts"]) == ("scaled x2", [20])


@pytest.mark.slow
def test_expert_tp_cuts_each_experts_width(audit):
    assert audit("needs_a_width_of_32").code == audit("repacked", "--expert-tp", "2").code == 0
    assert audit("needs_a_width_of_32", "--expert-tp", "2").code == 1
    refused = audit("repacked", "--expert-tp", "3")
    assert refused.code == 2 and "Experts 32 wide cannot be cut" in refused.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "quant", "backend"),
    [("gpt_oss", "none", "grouped_mm"), ("qwen3_moe", "int8", "w8a8"), ("qwen3_moe", "nvfp4", "w4a4")],
)
def test_shards_have_their_part_of_biases_and_packed_weights(moecheck, model, architecture, quant, backend):
    backend = backend if quant == "none" else f"{KERNELS.with_name('quantized_kernels.py')}:{backend}"
    flags = ["--quant", quant, "--backend", backend, "--layers", "0", "--expert-tp", "2"]
    result = moecheck("audit", "--model", model(architecture), *flags)
    assert result.code == 0, result.out


def test_a_raising_kernel_is_given_its_file_and_line(moecheck, model, tmp_path):
    (tmp_path / "mine.py").write_text("def forward(experts, rows, ids, weights):\n    return rows[0, 0, 0]\n")
    result = moecheck("audit", "--model", model(), "--backend", "mine.py:forward", "--json")
    assert "at mine.py, line 2" in only_finding(result)["message"]


@pytest.mark.parametrize(
    ("line", "architecture", "words"),
    [
        ("forward.takes = 'logit'", "mixtral", "Set it to 'logits'"),
        ("forward.prepare = True", "mixtral", "Set it to a function"),
        ("forward.takes = 'logits'", "phimoe", "router is not a common one"),
    ],
)
def test_a_declaration_that_cannot_be_met_is_refused(moecheck, model, tmp_path, line, architecture, words):
    (tmp_path / "mine.py").write_text(f"def forward(*_): ...\n{line}\n")
    result = moecheck("audit", "--model", model(architecture), "--backend", "mine.py:forward")
    assert result.code == 2 and words in result.err and "loading" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "mended"),
    [("monolithic_always_renormalising", "monolithic"), ("padding_spoils_a_shared_scale", "repacked")],
)
def test_the_saved_call_knows_the_declarations(audit, tmp_path, broken, mended):
    assert audit(broken, "--out", "found").code == 1
    script = [sys.executable, tmp_path / "found/reproduce.py"]
    failing = subprocess.run([*script, f"{KERNELS}:{broken}"], capture_output=True, text=True)
    assert failing.returncode == 1 and "worst row is off by" in failing.stdout, failing.stderr
    assert subprocess.run([*script, f"{KERNELS}:{mended}"]).returncode == 0
