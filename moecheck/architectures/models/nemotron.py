"""Nemotron-H: each layer is one block, and experts have no gate. Super's and Ultra's work between two projections."""

from collections.abc import Sequence
from typing import Any

from moecheck.architectures.cutting import cut_config
from moecheck.architectures.models.deepseek_v3 import like_v3
from moecheck.architectures.spec import ModelConfig, MoeSpec, TensorNames
from moecheck.formats.config import Config

NAMES = TensorNames(input_projection=("fc1_latent_proj",), output_projection=("fc2_latent_proj",))


def nemotron_h(config: ModelConfig) -> MoeSpec:
    return like_v3(config).but(activation=config["mlp_hidden_act"], names=NAMES, cut=_cut)


def _cut(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    """The layers' kinds are a list, or a letter each."""
    cut = cut_config(config, numbers)
    if kinds := config.get("layers_block_type"):
        cut["layers_block_type"] = [kinds[number] for number in numbers]
    if letters := config.get("hybrid_override_pattern"):
        cut["hybrid_override_pattern"] = "".join(letters[number] for number in numbers)
    return cut


SPECS = {"nemotron_h": nemotron_h}
