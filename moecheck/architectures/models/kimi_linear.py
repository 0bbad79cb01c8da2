"""Kimi Linear, and K3, whose experts work between two projections and have the capped gate `situ`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from moecheck.architectures.cutting import cut_config
from moecheck.architectures.spec import ModelConfig, MoeSpec, Shapes, TensorNames
from moecheck.formats.config import GROUPS, TOP_GROUPS, Config

NAMES = TensorNames(
    input_projection=("routed_expert_down_proj",),
    output_norm=("routed_expert_norm.weight",),
    output_projection=("routed_expert_up_proj",),
)
PACKED_MXFP4 = "mxfp4-pack-quantized"


def kimi_linear(config: ModelConfig) -> MoeSpec:
    is_situ = config.activation == "situ"
    spec = MoeSpec(
        top_k=config.top_k,
        scoring=config.get("moe_router_activation_func", "sigmoid"),
        renormalize=config["moe_renormalize", "norm_topk_prob"],
        groups=config[GROUPS] or 1,
        top_groups=config[TOP_GROUPS] or 1,
        fp32_logits=True,
        fp32_router=True,
        routed_scale=config["routed_scaling_factor"],
        activation="silu" if is_situ else config.activation,
        gate_cap=config.get("activation_situ_beta", 1.0) if is_situ else None,
        up_cap=config.get("activation_situ_linear_beta") if is_situ else None,
        norm_eps=config["rms_norm_eps"],
        names=NAMES,
        cut=_cut,
    )
    if not (width := config.get("routed_expert_hidden_size")):
        return spec
    with_latent_experts = partial(_with_latent_experts, width, config.get("latent_moe_use_norm", False))
    return spec.but(settings=_k3_settings(config), as_published=with_latent_experts, as_served=_as_served)


def _k3_settings(config: ModelConfig) -> dict[str, Any]:
    """transformers has only Kimi Linear's layers, so those around the block are its layers of full attention."""
    kinds = {"kda_layers": [], "full_attn_layers": list(range(1, config["num_hidden_layers"] + 1))}
    attention = config.get("linear_attn_config", {}) | kinds
    settings = {"linear_attn_config": attention, "attn_res_block_size": None, "mla_use_output_gate": False}
    quantization = config.get("quantization_config", {})
    if quantization.get("format") == PACKED_MXFP4:  # servers quantize only the experts, though it does not say so
        ignored = [*quantization.get("ignore", ()), "re:.*routed_expert_(down|up)_proj"]
        settings["quantization_config"] = quantization | {"ignore": ignored}
    return settings


def _as_served(config: Config) -> dict[str, Any]:
    """vLLM does this for the multimodal model. The text model alone would get other kernels."""
    quantization = config.get("quantization_config") or {}
    if quantization.get("format") != PACKED_MXFP4:
        return dict(config)
    return {**config, "quantization_config": quantization | {"quant_method": "mxfp4"}}


def _with_latent_experts(width: int, has_norm: bool, shapes: Shapes) -> Shapes:
    latent = dict(shapes)
    for key, shape in shapes.items():
        if ".experts." in key:
            latent[key] = (width, shape[1]) if key.endswith(".w2.weight") else (shape[0], width)
        elif key.endswith(".gate.weight"):
            block, hidden_size = key.removesuffix(".gate.weight"), shape[1]
            latent[f"{block}.routed_expert_down_proj.weight"] = (width, hidden_size)
            latent[f"{block}.routed_expert_up_proj.weight"] = (hidden_size, width)
            if has_norm:
                latent[f"{block}.routed_expert_norm.weight"] = (width,)
    return latent


def _cut(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    """Its lists of each kind of attention count layers from 1."""
    cut = cut_config(config, numbers)
    if attention := config.get("linear_attn_config"):
        kept = {
            key: [place for place, number in enumerate(numbers, 1) if number + 1 in attention[key]]
            for key in ("kda_layers", "full_attn_layers")
        }
        cut["linear_attn_config"] = attention | kept
    return cut


SPECS = {"kimi_linear": kimi_linear}
