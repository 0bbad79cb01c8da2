"""What each architecture's MoE block computes, written down here so that its code can be checked against it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moecheck.auditor.model import ACTIVATIONS, Activation, Block, Function, Matrix, SharedExpert
from moecheck.auditor.routers import Router
from moecheck.engines.transformers.layers import MoeLayer, join_gate_up

ACTIVATION_OF_MODULE = {
    "SiLU": "SiLU",
    "SiLUActivation": "SiLU",
    "GELUActivation": "GELU",
    "GELUTanh": "tanh GELU",
    "NewGELUActivation": "tanh GELU",
    "ReLU": "ReLU",
    "ReLUSquaredActivation": "squared ReLU",
}
ROUTER_WEIGHTS = ("gate.weight", "router.weight", "gate.wg.weight", "router.gate.weight")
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


def knows_router(layer: MoeLayer) -> bool:
    """Some blocks project the rows before the experts, and their routers see other rows than the experts do."""
    weights = [tensor for name, tensor in layer.around_experts().items() if name in ROUTER_WEIGHTS]
    is_listed = layer.experts.config.model_type in ROUTERS
    return is_listed and [tuple(weight.shape) for weight in weights] == [(layer.expert_count, layer.hidden_size)]


def router_and_block(
    layer: MoeLayer, stored: Mapping[str, Tensor], dtype: torch.dtype
) -> tuple[Router | None, Block | None]:
    """`stored` has the block's tensors, but for the routed experts'. A block with any that is not known is None."""
    if not knows_router(layer):
        return None, None
    config, unused = layer.experts.config, as_held(layer, stored, dtype)

    def take(is_wanted: Callable[[str], bool]) -> Tensor | None:
        return next((unused.pop(name) for name in list(unused) if is_wanted(name)), None)

    weight = take(lambda name: name in ROUTER_WEIGHTS)
    assert weight is not None
    bias, logit_bias = take(lambda name: name.endswith(SCORE_BIASES)), unused.pop("router.bias", None)
    router = ROUTERS[config.model_type](
        config, Router(weight, layer.top_k, bias=bias, logit_bias=logit_bias, dtype=dtype)
    )
    shared = _shared_expert(layer, unused)
    return router, None if unused else Block(shared=shared)


def as_held(layer: MoeLayer, stored: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """A block's tensors in the model's dtype, but for those that the architecture keeps in fp32."""
    config = layer.experts.config
    rule, blank = ROUTERS.get(config.model_type, _softmax), Router(torch.empty(0), layer.top_k, dtype=dtype)
    keeps_weight = rule(config, blank).dtype == torch.float32 and config.model_type not in WEIGHT_IN_MODEL_DTYPE

    def held(name: str, tensor: Tensor) -> Tensor:
        is_kept = name.endswith(SCORE_BIASES) or (name in ROUTER_WEIGHTS and keeps_weight)
        return tensor.to(torch.float32 if is_kept else dtype)

    return {name: held(name, tensor) for name, tensor in stored.items()}


def activation_of(layer: MoeLayer) -> Activation | None:
    """None: it is not one that the oracle knows."""
    experts, function = layer.experts, _function_of(layer.experts)
    if not experts.has_gate or experts._apply_gate.__name__ == "_default_apply_gate":
        return Activation(function, experts.has_gate) if function else None
    limit = getattr(experts, "limit", getattr(experts, "swiglu_limit", None))
    alpha = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", None))
    if alpha is not None:
        guess = Activation(lambda x: x * (alpha * x).sigmoid(), up_offset=1.0, limit=limit)
    elif function:
        guess = Activation(function, limit=limit)
    else:
        return None
    sample = 8 * torch.randn(4, 2 * layer.width, generator=torch.Generator().manual_seed(0))
    return guess if torch.allclose(guess(sample), borrowed_activation(layer)(sample), rtol=1e-4, atol=1e-4) else None


def borrowed_activation(layer: MoeLayer) -> Activation:
    experts = layer.experts
    if not experts.has_gate:
        return Activation(experts.act_fn, gated=False)

    def apply_gate(projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=1)
        return experts._apply_gate(join_gate_up(gate, up, layer.is_concatenated))

    return Activation(apply_gate, gated=False)


def post_norm_of(layer: MoeLayer, stored: Mapping[str, Tensor]) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The architecture's own code, on the checkpoint's tensors."""
    if not getattr(layer.experts, "has_post_expert_norm", False):
        return None
    experts = copy.deepcopy(layer.experts)
    experts.load_state_dict(stored, strict=False, assign=True)
    return experts._apply_post_expert_norm


def _function_of(module: nn.Module) -> Function | None:
    return ACTIVATIONS.get(ACTIVATION_OF_MODULE.get(type(getattr(module, "act_fn", None)).__name__, ""))


def _shared_expert(layer: MoeLayer, unused: dict[str, Tensor]) -> SharedExpert | None:
    """Takes its tensors out of `unused`."""
    name = next((name for name in SHARED_EXPERTS if f"{name}.up_proj.weight" in unused), None)
    if name is None or (function := _function_of(getattr(layer.block, name))) is None:
        return None
    first = [unused.pop(key) for part in ("gate", "up") if (key := f"{name}.{part}_proj.weight") in unused]
    expert = Matrix(torch.cat(first)), Matrix(unused.pop(f"{name}.down_proj.weight"))
    gate = unused.pop("shared_expert_gate.weight", None)
    return SharedExpert(expert, Activation(function, gated=len(first) == 2), gate)
