"""Kimi Linear, and K3, whose experts work between two projections and have the capped gate `situ`."""

from collections.abc import Sequence
from typing import Any

from moecheck.architectures.cutting import cut_config
from moecheck.architectures.spec import ModelConfig, MoeSpec, TensorNames
from moecheck.formats.config import GROUPS, TOP_GROUPS, Config

NAMES = TensorNames(
    input_projection=("routed_expert_down_proj",),
    output_norm=("routed_expert_norm.weight",),
    output_projection=("routed_expert_up_proj",),
)


def kimi_linear(config: ModelConfig) -> MoeSpec:
    is_situ = config.activation == "situ"
    return MoeSpec(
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
