"""Llama 4: one expert for each token, whose input is times the sigmoid of its logit."""

from collections.abc import Sequence
from typing import Any

from moecheck.architectures.cutting import cut_config, without
from moecheck.architectures.spec import ModelConfig, MoeSpec
from moecheck.formats.config import Config


def llama4(config: ModelConfig) -> MoeSpec:
    return MoeSpec(
        top_k=config.top_k,
        scoring="sigmoid",
        renormalize=False,
        chooses_by_logits=True,
        weight_on_input=True,
        activation=config.activation,
        has_transposed_stacks=True,
        cut=_cut,
    )


def _cut(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    """Unless the config lists them, every fourth layer has no rotary angles."""
    interval, depth = config.get("no_rope_layer_interval", 4), config["num_hidden_layers"]
    has_rope = config.get("no_rope_layers") or [int((number + 1) % interval != 0) for number in range(depth)]
    config = without(config, "moe_layers") | {"no_rope_layers": has_rope}
    return cut_config(config, numbers) | {"interleave_moe_layer_step": 1}


SPECS = {"llama4_text": llama4}
