"""Step 3.5 and 3.7: a shared expert beside the block, and in some layers a clamp after the activation."""

from collections.abc import Sequence
from typing import Any

from moecheck.architectures.cutting import cut_config, without
from moecheck.architectures.shapes import gate_and_up_apart, renamed
from moecheck.architectures.spec import ModelConfig, MoeSpec, Shapes, TensorNames
from moecheck.formats.config import EXPERTS, Config

NAMES = TensorNames(bias=("gate.e_score_correction_bias", "router_bias"), shared=("shared_experts", "../share_expert"))
PUBLISHED_NAMES = {
    r"\.mlp\.gate\.e_score_correction_bias$": ".moe.router_bias",
    r"\.mlp\.gate\.": ".moe.gate.",
    r"\.mlp\.experts\.(\w+_proj)$": r".moe.\1.weight",
    r"\.mlp\.shared_experts\.": ".share_expert.",
}


def step(config: ModelConfig) -> MoeSpec:
    renormalize = config.get("norm_expert_weight", True)
    # transformers takes a flat step3p7 config for an empty one, and builds the whole model from its defaults.
    settings = {
        "model_type": "step3p5",
        "architectures": ["Step3p5ForCausalLM"],
        "n_routed_experts": config[EXPERTS],
        "norm_expert_weight": renormalize,
        "need_fp32_gate": True,
        "pad_token_id": config.get("pad_token_id", 1),
    }
    return MoeSpec(
        top_k=config["moe_top_k", "num_experts_per_tok"],
        scoring=config.get("moe_router_activation", "sigmoid"),
        renormalize=renormalize,
        fp32_router=True,
        routed_scale=config.get("moe_router_scaling_factor", 1.0),
        scale_on_output=True,
        limit=config.get("swiglu_limits"),
        shared_limit=config.get("swiglu_limits_shared"),
        limit_after_activation=True,
        names=NAMES,
        has_zero_centered_norms=True,
        cut=_cut,
        settings=settings,
        as_published=_as_published,
    )


def _as_published(shapes: Shapes) -> Shapes:
    return renamed(gate_and_up_apart(shapes), PUBLISHED_NAMES)


def _cut(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    cut = cut_config(without(config, "per_layer_config", "mtp_layer_types", "mtp_mlp_layer_types"), numbers)
    return cut | {"moe_layers_enum": ",".join(map(str, range(len(numbers))))}


SPECS = {"step3p5": step, "step3p7": step}
