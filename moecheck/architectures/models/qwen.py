"""Qwen's, and the others whose softmax router renormalises only if the config says so."""

from collections.abc import Sequence
from typing import Any

from moecheck.architectures.cutting import cut_config
from moecheck.architectures.spec import ModelConfig, MoeSpec
from moecheck.formats.config import Config


def qwen2(config: ModelConfig) -> MoeSpec:
    return MoeSpec(top_k=config.top_k, activation=config.activation, renormalize=config["norm_topk_prob"])


def qwen3(config: ModelConfig) -> MoeSpec:
    return qwen2(config).but(has_qk_norm=True)


def qwen3_vl(config: ModelConfig) -> MoeSpec:
    """No engine has a class for its text model alone, which is Qwen3's."""
    rope = {"rope_type": "default", "rope_theta": config.get("rope_theta", 5e6)}
    settings = {"model_type": "qwen3_moe", "norm_topk_prob": True, "rope_scaling": None, "rope_parameters": rope}
    return MoeSpec(top_k=config.top_k, activation=config.activation, has_qk_norm=True, settings=settings)


def qwen3_next(config: ModelConfig) -> MoeSpec:
    return qwen3(config).but(has_zero_centered_norms=True, cut=_cut_hybrid)


def qwen3_5(config: ModelConfig) -> MoeSpec:
    spec = MoeSpec(top_k=config.top_k, activation=config.activation)
    return spec.but(has_qk_norm=True, has_zero_centered_norms=True, cut=_cut_hybrid)


def qwen4(config: ModelConfig) -> MoeSpec:
    return qwen3_next(config).but(has_qk_norm=False)


def flint(config: ModelConfig) -> MoeSpec:
    return qwen2(config).but(scoring="sigmoid", fp32_logits=True, fp32_router=True)


def lara(config: ModelConfig) -> MoeSpec:
    return qwen2(config).but(fp32_logits=True)


def _cut_hybrid(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    """Each layer keeps its kind of attention."""
    if (interval := config.get("full_attention_interval")) and "layer_types" not in config:
        depth = config["num_hidden_layers"]
        kinds = ["linear_attention" if (number + 1) % interval else "full_attention" for number in range(depth)]
        config = {**config, "layer_types": kinds}
    return cut_config(config, numbers)


SPECS = {
    **dict.fromkeys(("qwen2_moe", "flex_olmo", "mellum"), qwen2),
    **dict.fromkeys(("qwen3_moe", "olmoe"), qwen3),
    **dict.fromkeys(("qwen4_exp_text", "qwen4_moe_text"), qwen4),
    "qwen3_vl_moe_text": qwen3_vl,
    "qwen3_next": qwen3_next,
    "qwen3_5_moe_text": qwen3_5,
    "flint": flint,
    "lara_mini": lara,
}
