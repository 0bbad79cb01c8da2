"""ZAYA."""

from moecheck.architectures.spec import ModelConfig, MoeSpec


def zaya(config: ModelConfig) -> MoeSpec:
    reason = "it is an MLP with a state from the layer before"
    return MoeSpec(top_k=config.top_k, activation=config.activation, unknown_router=reason)


SPECS = {"zaya": zaya}
