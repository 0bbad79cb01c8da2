"""Correct kernels pass however they round, and a fault shows well under their noise. benchmarks/ has the long sweep."""

from functools import cache
from pathlib import Path

import checkpoints
import outliers
import pytest
import rounding_kernels
from marks import slow_cases

KERNELS = Path(__file__).with_name("rounding_kernels.py")
slow = pytest.mark.slow
BROKEN = """
import torch
from rounding_kernels import *

def then(inner, change):
    forward = lambda *call: change(inner(*call))
    vars(forward).update(vars(inner))
    return forward

def spoil_rows(output):
    output[5::50] += 0.6 * output[5::50].roll(1, dims=1)
    return output

rows_60_percent_wrong = then(nvfp4, spoil_rows)
one_column_hot = then(fp8_token, lambda output: output * (1 + 0.2 * (torch.arange(64) == 9)).to(output.dtype))
weights_3_percent_off = kernel(lambda x, w: sums(x, w * (1 + 0.03 * torch.sign(w.roll(1, 0)))))
sums = partial_sums(lambda _: 16)
inputs_leak = kernel(lambda x, w: in_fp4(x + 0.06 * x.roll(1, 1), w), activations="nvfp4")
in_fp4 = quantized(to_fp4, nvfp4_scale, 16)
fp8_undeclared = kernel(quantized(to_fp8, lambda peaks: peaks / 448))
fp8_product_32 = activating_apart(32)  # not for the sweep: it would group gpt-oss's interleaved columns
static = kernel(quantized(to_fp8, lambda peaks: torch.tensor(0.05)), activations="fp8")

def truncating(experts, hidden_states, topk_ids, topk_weights):
    cut = lambda values: (values.view(torch.int32) >> 16 << 16).view(torch.float32)
    output = torch.zeros(hidden_states.shape)
    for number in topk_ids.unique().tolist():
        rows, slots = (topk_ids == number).nonzero(as_tuple=True)
        inner = experts._apply_gate(hidden_states[rows].float() @ experts.gate_up_proj[number].float().T)
        output.index_add_(0, rows, cut(inner) @ experts.down_proj[number].float().T * topk_weights[rows, slots, None])
    return cut(output).bfloat16()

one_percent_small = then(fp32_inside, lambda output: output * 0.989)
small_at_9_tokens = then(fp8_with_a_margin, lambda output: output * (0.93 if len(output) == 9 else 1))
margin_with_spoiled_rows = then(fp8_with_a_margin, spoil_rows)
"""


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    return cache(
        lambda kind, **sizes: outliers.save("qwen2_moe", tmp_path_factory.mktemp("model") / kind, kind, **sizes)
    )


@pytest.fixture
def audit(moecheck, recipe, many_experts, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(KERNELS.parent)
    (tmp_path / "broken.py").write_text(BROKEN)

    def call(name, *flags, kind="outputs", **sizes):
        backend = f"{KERNELS}:{name}" if name in rounding_kernels.NAMES else f"broken.py:{name}"
        target = ["--model", many_experts(kind, **sizes), "--dtype", "bf16", "--backend", backend]
        return moecheck("audit", recipe(audit={"max_tokens": 1024}), *target, "--json", *flags)

    return call


@slow
@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("split_k", "outputs", "plain bf16"),
        ("fp8_tensor", "neurons", "for each tensor"),
        ("fp8_power_of_two", "inputs", "a power of two"),
        ("fp8_with_a_margin", "inputs", "no known kind"),
        ("int8_group", "neurons", "for each 32 values"),
        ("int8_zero_point", "outputs", "zero point"),
        ("nvfp4", "neurons", "in fp8, under a scale for each token"),
        ("mxfp4", "inputs", "a power of two"),
    ],
)
def test_a_correct_kernel_passes_and_its_rounding_is_named(audit, name, kind, words):
    result = audit(name, kind=kind)
    assert result.code == 0 and words in result.check("audit")["metrics"]["rounding"][0], result.out


@slow
@pytest.mark.parametrize(
    ("name", "kind", "seed", "code"),
    [
        ("fp8_with_a_margin", "none", 68, 0),
        ("small_at_9_tokens", "none", 68, 1),
        ("fp8_with_a_margin", "neurons", 301, 0),
    ],
)
def test_calls_are_judged_from_the_gain_that_a_margin_gives_all_experts(audit, tmp_path, name, kind, seed, code):
    """All rows are 3 to 5% small. With these seeds, a call of the experts or of the block is a little smaller yet."""
    model = outliers.save("deepseek_v3", tmp_path / "deepseek", kind)
    result = audit(name, "--model", model, "--dtype", "fp16", "--seed", str(seed))
    assert result.code == code, result.out


@slow
@pytest.mark.parametrize(
    ("name", "seed", "code"),
    [("fp8_with_a_margin", 479, 0), ("fp8_with_a_margin", 1000, 0), ("margin_with_spoiled_rows", 1000, 1)],
)
def test_unknown_scales_may_flip_a_clamped_neuron_and_excuse_no_other_row(audit, tmp_path, name, seed, code):
    """With the first seed one row flips at few scales. With the second, more than 8 rows of one call do."""
    model = outliers.save("gpt_oss", tmp_path / "gpt_oss", "neurons")
    result = audit(name, "--model", model, "--dtype", "fp16", "--seed", str(seed))
    assert result.code == code, result.out


@slow
def test_long_sums_in_16_bits_pass_and_hide_no_fault(audit):
    sizes = {"hidden_size": 2048, "num_experts": 4, "num_experts_per_tok": 2}
    result = audit("sums_of_16", "--layers", "0", **sizes)
    assert result.code == 0 and "partial sums in bf16" in result.check("audit")["metrics"]["rounding"][0], result.out
    assert audit("weights_3_percent_off", "--layers", "0", **sizes).code == 1


@slow
def test_a_first_product_in_fp8_is_named_only_where_it_is_made_and_hides_no_fault(audit):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 16}
    for name in ("fp8_product", "fp8_product_32", "fp8_group", "fp8_with_a_margin"):
        result = audit(name, "--layers", "0", **sizes)
        is_named = "first product" in result.check("audit")["metrics"]["rounding"][0]
        assert (result.code, is_named) == (0, "product" in name), result.out
    result = audit("fp8_product", "--layers", "0", "--inject", "scale:expert=7,factor=1.02", **sizes)
    (finding,) = result.check("audit")["findings"]
    assert finding["experts"] == [7] and finding["factor"] == pytest.approx(1.02, abs=0.005)


def test_tf32_passes_and_is_named(moecheck, model):
    result = moecheck("audit", "--model", model(), "--layers", "0", "--backend", f"{KERNELS}:tf32", "--json")
    assert (result.code, result.check("audit")["metrics"]["rounding"]) == (0, ["TF32, truncated"])


def test_a_factor_is_told_from_the_tf32_under_it(moecheck, model):
    flags = ["--layers", "0", "--backend", f"{KERNELS}:tf32", "--inject", "double-allreduce", "--json"]
    result = moecheck("audit", "--model", model(), *flags)
    assert (result.causes("audit"), result.json["target"]["ran"]["tf32"]) == (["scaled x2"], True)


@slow
def test_truncation_to_bf16_is_told_from_a_factor(audit):
    result = audit("truncating", "--layers", "0")
    assert (result.code, result.check("audit")["metrics"]["rounding"]) == (0, ["bf16, truncated"])
    result = audit("one_percent_small", "--layers", "0")
    assert (result.code, result.check("audit")["metrics"]["rounding"]) == (1, ["plain bf16"])
    result = audit("truncating", "--layers", "0", "--inject", "scale:expert=77,factor=1.01")
    (finding,) = result.check("audit")["findings"]
    assert finding["experts"] == [77]


@pytest.mark.parametrize(
    ("name", "factor"),
    [("plain", 1.01), ("fp8_token", 1.02), ("nvfp4", 1.05), *slow_cases(("fp8_tensor", 0.98), ("int8_token", 1.02))],
)
def test_one_expert_slightly_off_is_named(audit, name, factor):
    (finding,) = audit(name, "--inject", f"scale:expert=77,factor={factor}").check("audit")["findings"]
    assert finding["experts"] == [77] and finding["factor"] == pytest.approx(factor, abs=0.005)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("one_column_hot", "column 9 is"),
        ("fp8_undeclared", "declare `activations`"),
        *slow_cases(("rows_60_percent_wrong", "of 1024"), ("inputs_leak", "unexplained")),
    ],
)
def test_a_fault_does_not_pass_for_rounding(audit, name, words):
    result = audit(name, kind="none")
    assert result.code == 1 and words in result.check("audit")["findings"][0]["message"], result.out


@slow
def test_static_scales_are_the_checkpoints(moecheck, model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(KERNELS.parent)
    (tmp_path / "kernels.py").write_text(BROKEN)
    for preset in ("FP8_DYNAMIC", "FP8"):
        checkpoints.quantize(model("qwen3_moe"), tmp_path / preset, preset, skip="attn", ignore=["re:.*attn"])
    flags = ["audit", "--layers", "1", "--backend", "kernels.py:static", "--json", "--model"]
    unstated = moecheck(*flags, "FP8_DYNAMIC")
    assert unstated.code == 1 and "has a cap" in unstated.out, unstated.check("audit")["findings"]
    stated = moecheck(*flags, "FP8")
    assert stated.code == 0 and "the checkpoint's static scales" in stated.check("audit")["metrics"]["rounding"][0]


@slow
@pytest.mark.parametrize(
    ("name", "seed", "code"),
    [("nvfp4", 46, 0), ("int8_tensor", 86, 125)],
    ids=["a tie in an outlier's scale", "a term that the block's sum absorbs, under limits too wide for a pass"],
)
def test_a_rare_effect_of_rounding_is_no_alarm(moecheck, tmp_path, name, seed, code):
    target = ["--model", outliers.save("deepseek_v3", tmp_path / "model", "inputs"), "--backend", f"{KERNELS}:{name}"]
    result = moecheck("audit", *target, "--dtype", "bf16", "--seed", seed)
    assert result.code == code, result.out
