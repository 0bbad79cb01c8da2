"""What each architecture's MoE block computes, written down here so that any engine can be checked against it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.auditor.model import ACTIVATIONS, Activation, Function, Matrix, SharedExpert
from moecheck.auditor.routers import Router

ROUTER_WEIGHTS = ("gate.weight", "router.weight", "gate.wg.weight", "router.gate.weight", "router.layer.weight")
SCORE_BIASES = ("e_score_correction_bias", "expert_bias")
SHARED_EXPERTS = ("shared_experts", "shared_expert", "shared_mlp")

# Each takes the config and a softmax router that renormalises, in the model's dtype.
Rule = Callable[[Any, Router], Router]


def _softmax(_: Any, router: Router) -> Router:
    return router


def _softmax_as_configured(config: Any, router: Router) -> Router:
    return replace(router, renormalize=config.norm_topk_prob)


def _grouped(config: Any, router: Router) -> Router:
    router = replace(router, groups=config.n_group or 1, top_groups=config.topk_group or 1)
    return replace(router, renormalize=config.norm_topk_prob, scale=config.routed_scaling_factor)


def _deepseek_v3(config: Any, router: Router) -> Router:
    return replace(_grouped(config, router), scoring="sigmoid", dtype=torch.float32)


def _deepseek_v2(config: Any, router: Router) -> Router:
    router = replace(_grouped(config, router), renormalize=False, group_top_k=1, dtype=torch.float32)
    return replace(router, groups=1, top_groups=1) if config.topk_method == "greedy" else router


def _each(rule: Rule, model_types: str) -> dict[str, Rule]:
    return dict.fromkeys(model_types.split(), rule)


ROUTERS: dict[str, Rule] = {
    **_each(_softmax, "aria_text gpt_oss hunyuan_v1_moe minimax mixtral qwen3_5_moe_text qwen3_vl_moe_text"),
    **_each(_softmax, "granitemoe granitemoe_swa granitemoehybrid granitemoeshared"),
    **_each(_softmax_as_configured, "flex_olmo mellum olmoe qwen2_moe qwen3_moe qwen3_next"),
    **_each(_softmax_as_configured, "qwen4_exp_text qwen4_moe_text"),
    **_each(_deepseek_v3, "axk1 bailing_hybrid deepseek_v3 deepseek_v32 dots1 exaone_moe glm4_moe glm4_moe_lite"),
    **_each(_deepseek_v3, "glm_moe_dsa kimi_linear mimo_v2_flash minicpm5_moe nemotron_h param2moe sarvam_mla"),
    **_each(_deepseek_v3, "sarvam_moe solar_open"),
    "afmoe": lambda config, router: replace(router, scoring="sigmoid", scale=config.route_scale),
    "deepseek_v2": _deepseek_v2,
    "ernie4_5_moe": lambda _, router: replace(router, dtype=torch.float32),
    "flint": lambda config, router: replace(
        router, scoring="sigmoid", renormalize=config.norm_topk_prob, dtype=torch.float32
    ),
    "hy_v3": lambda config, router: replace(
        router, scoring="sigmoid", scale=config.router_scaling_factor, dtype=torch.float32
    ),
    "jamba": lambda _, router: replace(router, renormalize=False),
    "lara_mini": lambda config, router: replace(router, renormalize=config.norm_topk_prob, dtype=torch.float32),
    "lfm2_moe": lambda config, router: replace(
        router, scoring="sigmoid", renormalize=config.norm_topk_prob, scale=config.routed_scaling_factor
    ),
    "minimax_m2": lambda _, router: replace(router, scoring="sigmoid"),
    "mistral4": _grouped,
}
# These compute their logits in fp32, from a weight that is not kept so.
WEIGHT_IN_MODEL_DTYPE = ("lara_mini",)

# Their experts are of the common kind, and their routers are not.
PLAIN_EXPERTS = (
    *("axk2", "beam", "cohere2_moe", "deepseek_v4", "dots3_note_text", "gemma4_text", "inkling_text", "laguna"),
    *("minimax_m3_vl_text", "phimoe", "zaya"),
)
ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
ACTIVATION_OF_NAME = {
    **dict.fromkeys(("silu", "swish"), "SiLU"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "tanh GELU"),
    "gelu": "GELU",
    "relu": "ReLU",
    "relu2": "squared ReLU",
}
WITH_UP_OFFSET = ("gpt_oss", "minimax_m3_vl_text")


def activation_in(config: Mapping[str, Any], gated: bool) -> Activation | None:
    """Of the routed experts, from a config.json alone. None: it is not known."""
    model_type = config["model_type"]
    if (model_type not in ROUTERS and model_type not in PLAIN_EXPERTS) or any(
        config.get("expert_swiglu_limit_list") or ()
    ):
        return None
    if model_type in WITH_UP_OFFSET:
        alpha = config.get("swiglu_alpha", 1.702)
        return Activation(lambda x: x * (alpha * x).sigmoid(), up_offset=1.0, limit=config.get("swiglu_limit", 7.0))
    name = ACTIVATION_OF_NAME.get(next((config[key] for key in ACTIVATION_KEYS if config.get(key)), "silu"))
    return Activation(ACTIVATIONS[name], gated, limit=config.get("swiglu_limit") or None) if name else None


def as_held(config: Any, stored: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """A block's tensors in the model's dtype, but for those that the architecture keeps in fp32."""
    rule, blank = ROUTERS.get(config.model_type, _softmax), Router(torch.empty(0), 1, dtype=dtype)
    keeps_weight = rule(config, blank).dtype == torch.float32 and config.model_type not in WEIGHT_IN_MODEL_DTYPE

    def held(name: str, tensor: Tensor) -> Tensor:
        is_kept = name.endswith(SCORE_BIASES) or (name in ROUTER_WEIGHTS and keeps_weight)
        return tensor.to(torch.float32 if is_kept else dtype)

    return {name: held(name, tensor) for name, tensor in stored.items()}


def take_router(config: Any, unused: dict[str, Tensor], top_k: int, dtype: torch.dtype) -> Router:
    """Takes its tensors out of `unused`, which has a block's by their names in it."""

    def take(is_wanted: Callable[[str], bool]) -> Tensor | None:
        return next((unused.pop(name) for name in list(unused) if is_wanted(name)), None)

    weight = take(lambda name: name in ROUTER_WEIGHTS)
    assert weight is not None
    bias, logit_bias = take(lambda name: name.endswith(SCORE_BIASES)), unused.pop("router.bias", None)
    return ROUTERS[config.model_type](config, Router(weight, top_k, bias=bias, logit_bias=logit_bias, dtype=dtype))


def shared_expert_name(tensors: Mapping[str, Tensor]) -> str | None:
    return next((name for name in SHARED_EXPERTS if f"{name}.up_proj.weight" in tensors), None)


def take_shared_expert(name: str, unused: dict[str, Tensor], function: Function) -> SharedExpert:
    first = [unused.pop(key) for part in ("gate", "up") if (key := f"{name}.{part}_proj.weight") in unused]
    expert = Matrix(torch.cat(first)), Matrix(unused.pop(f"{name}.down_proj.weight"))
    gate = unused.pop("shared_expert_gate.weight", None)
    return SharedExpert(expert, Activation(function, gated=len(first) == 2), gate)
