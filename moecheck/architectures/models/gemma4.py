"""Gemma 4. Its router and its experts each take the residual stream through a norm of their own.

The block is those two. The layer adds its dense MLP, between other norms.
"""

from collections.abc import Sequence
from typing import Any

from moecheck.architectures.cutting import cut_config, without
from moecheck.architectures.spec import ModelConfig, MoeSpec, TensorNames
from moecheck.errors import UsageError
from moecheck.formats.config import Config

NAMES = TensorNames(
    router=("router.proj.weight",),
    router_norm=("router.scale",),
    expert_scales=("router.per_expert_scale",),
    input_norm=("pre_feedforward_layernorm_2.weight",),
)
FULL, SLIDING = "full_attention", "sliding_attention"


def gemma4(config: ModelConfig) -> MoeSpec:
    return MoeSpec(
        top_k=config.top_k,
        chooses_by_logits=True,
        activation=config["hidden_activation"],
        norm_eps=config["rms_norm_eps"],
        names=NAMES,
        block_is_layer=True,
        cut=_cut,
    )


def _cut(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    """Every loader makes the last layer a full one, and those have other heads."""
    cut = cut_config(without(config, "per_layer_config"), numbers)
    if cut["layer_types"][-1] == FULL:
        return cut
    if FULL in cut["layer_types"]:
        raise UsageError(
            "Gemma 4 must end with a layer of full attention. End --layers with one, or give none of those."
        )
    rope = cut["rope_parameters"][SLIDING]
    return cut | {
        "layer_types": [*cut["layer_types"][:-1], FULL],
        "global_head_dim": cut["head_dim"],
        "num_global_key_value_heads": cut["num_key_value_heads"],
        "attention_k_eq_v": False,
        "rope_parameters": {SLIDING: rope, FULL: rope},
    }


SPECS = {"gemma4_text": gemma4}
