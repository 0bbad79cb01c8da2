"""The router, the routed scale and the shared expert, with no baseline. The faults are patches of the model's code."""

import shutil

import checkpoints
import pytest
import torch
from marks import slow_cases
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MLP, DeepseekV3MoE, DeepseekV3TopkRouter

MANY = {"n_routed_experts": 128, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
ROUTE, BLOCK = DeepseekV3TopkRouter.forward, DeepseekV3MoE.forward


@pytest.fixture
def audit(moecheck, model, recipe):
    def call(*flags):
        target = ["--model", model("deepseek_v3", **MANY), "--dtype", "bf16", "--layers", "2"]
        return moecheck("audit", recipe(audit={"max_tokens": 300}), *target, "--json", *flags)

    return call


def with_setting(name, value):
    def forward(self, hidden_states):
        before = getattr(self, name)
        setattr(self, name, value(self))
        output = ROUTE(self, hidden_states)
        setattr(self, name, before)
        return output

    return forward


def bf16_product_when_small(self, hidden_states):
    with torch.autocast("cpu", enabled=hidden_states.shape[:-1].numel() <= 16):
        logits, weights, ids = ROUTE(self, hidden_states)
    return logits, weights.float(), ids


def a_few_last_picks_wrong(self, hidden_states):
    logits, weights, ids = ROUTE(self, hidden_states)
    is_due = hidden_states.flatten(0, -2)[:, 0] > 2
    return logits, weights, torch.where(is_due[:, None] & (ids == ids[:, -1:]), logits.argmin(1, keepdim=True), ids)


@pytest.mark.parametrize(
    ("forward", "cause", "words"),
    [
        (a_few_last_picks_wrong, "wrong routing", "go to other experts"),
        (
            with_setting("e_score_correction_bias", lambda self: self.e_score_correction_bias.bfloat16()),
            "router in low precision",
            "bias is rounded to bf16",
        ),
        *slow_cases(
            (with_setting("routed_scaling_factor", lambda _: 1.0), "wrong routing", "scale of 2.5 is dropped"),
            (with_setting("norm_topk_prob", lambda _: False), "wrong routing", "not renormalised"),
            (with_setting("topk_group", lambda self: self.num_group), "wrong routing", "from all groups"),
            (with_setting("e_score_correction_bias", lambda _: torch.zeros(128)), "wrong routing", "bias is not added"),
            (bf16_product_when_small, "router in low precision", "at 1-16 tokens"),
        ),
    ],
)
def test_a_router_that_disagrees_with_its_config_is_named(audit, monkeypatch, forward, cause, words):
    monkeypatch.setattr(DeepseekV3TopkRouter, "forward", forward)
    (finding,) = audit().check("audit")["findings"]
    assert (finding["layers"], finding["cause"]) == ([2], cause) and words in finding["message"], finding


def routed_times(factor):
    def forward(self, hidden_states):
        shared = self.shared_experts(hidden_states)
        return (BLOCK(self, hidden_states) - shared) * factor + shared

    return forward


def shared_dropped_in_prefill(self, hidden_states):
    return BLOCK(self, hidden_states) - self.shared_experts(hidden_states) * (hidden_states.shape[1] > 256)


def gate_and_up_swapped(self, rows):
    return self.down_proj(self.act_fn(self.up_proj(rows)) * self.gate_proj(rows))


@pytest.mark.parametrize(
    ("owner", "forward", "cause", "words"),
    [
        (DeepseekV3MoE, routed_times(1.02), "wrong routed scale", "x1.02"),
        (DeepseekV3MoE, shared_dropped_in_prefill, "wrong shared expert", "at 257, 264, 272"),
        *slow_cases(
            (DeepseekV3MoE, routed_times(2.5), "wrong routed scale", "x2.5"),
            (DeepseekV3MLP, gate_and_up_swapped, "wrong shared expert", ""),
        ),
    ],
)
def test_what_the_block_adds_is_checked(audit, monkeypatch, owner, forward, cause, words):
    monkeypatch.setattr(owner, "forward", forward)
    (finding,) = audit().check("audit")["findings"]
    assert (finding["layers"], finding["cause"]) == ([2], cause) and words in finding["message"], finding


def test_the_models_own_code_passes(audit):
    assert audit().code == 0


def test_a_router_that_the_oracle_does_not_follow_is_named_in_the_last_line(moecheck, model):
    check = moecheck("audit", "--model", model("longcat_flash"), "--layers", "0", "--json").check("audit")
    assert (check["status"], check["metrics"]["parts"]) == ("pass", ["experts"])
    assert [gap["part"] for gap in check["gaps"] if gap["is_whole"]] == ["router", "block"]
    shown = moecheck("audit", "--model", model("longcat_flash"), "--layers", "0").out
    assert shown.splitlines()[-1] == "PASS (not checked: the router, the block)"


@pytest.mark.parametrize(
    ("scale", "words"), [(None, "missing"), *slow_cases((float("inf"), "infinite"), (-1.0, "negative"))]
)
def test_an_unusable_input_scale_is_named_with_its_expert(moecheck, model, tmp_path, scale, words):
    checkpoints.quantize(model("qwen3_moe"), tmp_path / "nvfp4", "NVFP4", skip="attn", ignore=["re:.*attn"])
    flags = ["audit", "--backend", "reference", "--layers", "1", "--json", "--model"]
    assert moecheck(*flags, "nvfp4").code == 0

    weights = shutil.copytree(tmp_path / "nvfp4", tmp_path / "damaged") / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    key = "model.layers.1.mlp.experts.5.up_proj.input_global_scale"
    tensors.pop(key) if scale is None else tensors[key].fill_(scale)
    save_file(tensors, weights)
    (finding,) = moecheck(*flags, "damaged").check("audit")["findings"]
    assert (finding["layers"], finding["experts"], finding["cause"]) == ([1], [5], "bad input scale")
    assert words in finding["message"]


def test_experts_under_unknown_names_are_called_that(moecheck, model, tmp_path):
    weights = shutil.copytree(model("qwen3_moe"), tmp_path / "renamed") / "model.safetensors"
    save_file(
        {key.replace(".down_proj.", ".w_out."): tensor.clone() for key, tensor in load_file(weights).items()}, weights
    )
    result = moecheck("audit", "--model", "renamed", "--layers", "0")
    assert result.code == 2 and "no loader knows" in result.err and "w_out" in result.err


@pytest.mark.parametrize(("stored_as", "causes"), [(torch.float32, []), (torch.bfloat16, ["router in low precision"])])
def test_a_routers_weight_may_be_cast_only_with_the_whole_checkpoint(
    moecheck, model, recipe, tmp_path, monkeypatch, stored_as, causes
):
    folder = shutil.copytree(model("deepseek_v3", **MANY), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    cast = {name: tensor.to(stored_as) for name, tensor in tensors.items() if ".mlp.gate." not in name}
    save_file(tensors | cast, folder / "model.safetensors", metadata={"format": "pt"})
    rounded = with_setting("weight", lambda self: torch.nn.Parameter(self.weight.bfloat16(), requires_grad=False))
    monkeypatch.setattr(DeepseekV3TopkRouter, "forward", rounded)
    target = ["--model", folder, "--dtype", "bf16", "--layers", "2"]
    assert moecheck("audit", recipe(audit={"max_tokens": 64}), *target, "--json").causes("audit") == causes
