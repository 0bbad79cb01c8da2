"""Mixtral, and the others that take the softmax of the top logits."""

from moecheck.architectures.spec import ModelConfig, MoeSpec
from moecheck.formats.config import ExpertStorage


def mixtral(config: ModelConfig) -> MoeSpec:
    return MoeSpec(top_k=config.top_k, activation=config.activation)


def aria(config: ModelConfig) -> MoeSpec:
    storage = ExpertStorage(stacks={"experts.fc1.weight": "gate_up", "experts.fc2.weight": "down"})
    return mixtral(config).but(storage=storage, has_transposed_stacks=True)


def ernie(config: ModelConfig) -> MoeSpec:
    return mixtral(config).but(fp32_logits=True, fp32_router=True)


def jamba(config: ModelConfig) -> MoeSpec:
    return mixtral(config).but(renormalize=False)


GRANITE = ("granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared")
SPECS = {
    **dict.fromkeys(("mixtral", "hunyuan_v1_moe", "minimax", *GRANITE), mixtral),
    "aria_text": aria,
    "ernie4_5_moe": ernie,
    "jamba": jamba,
}
