"""MiniMax M2, and M3, which has gpt-oss's gate and a shared expert."""

from collections.abc import Sequence
from typing import Any

from moecheck.architectures.cutting import cut_config
from moecheck.architectures.shapes import NUMBERED, one_matrix_each, renamed
from moecheck.architectures.spec import ModelConfig, MoeSpec, Shapes
from moecheck.formats.config import Config

PUBLISHED_NAMES = {
    r"\.mlp\.gate\.(?=e_score_correction_bias)": ".block_sparse_moe.",
    r"\.mlp\.(?=experts|shared_experts|gate\.)": ".block_sparse_moe.",
    r"\.indexer\.": ".index_",
}


def m2(config: ModelConfig) -> MoeSpec:
    return MoeSpec(
        top_k=config.top_k, scoring="sigmoid", fp32_router=True, activation=config.activation, has_router_bias=True
    )


def m3(config: ModelConfig) -> MoeSpec:
    """Its hidden_act is `swigluoai`, or `silu` once transformers has saved it, and means the same."""
    limit = config.get("swiglu_limit", 7.0)
    return MoeSpec(
        top_k=config.top_k,
        scoring="sigmoid",
        fp32_router=True,
        routed_scale=config.get("routed_scaling_factor", 2.0),
        scale_on_output=True,
        alpha=config.get("swiglu_alpha", 1.702),
        up_offset=1.0,
        limit=limit,
        shared_limit=limit,
        has_zero_centered_norms=True,
        cut=_cut,
        settings={"model_type": "minimax_m3_vl_text", "architectures": ["MiniMaxM3SparseForCausalLM"]},
        as_published=_as_published,
    )


def _as_published(shapes: Shapes) -> Shapes:
    return renamed(one_matrix_each(shapes, NUMBERED), PUBLISHED_NAMES)


def _cut(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    cut = cut_config(config, numbers)
    if sparse := config.get("sparse_attention_config"):
        by_layer = {key: value for key, value in sparse.items() if isinstance(value, list)}
        cut["sparse_attention_config"] = sparse | {key: [by_layer[key][n] for n in numbers] for key in by_layer}
    return cut


SPECS = {"minimax_m2": m2, "minimax_m3": m3, "minimax_m3_vl_text": m3}
