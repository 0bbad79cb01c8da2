"""Phi-3.5-MoE, whose sparse mixer gives each chosen expert its share among those that are nearly as good."""

from moecheck.architectures.spec import ModelConfig, MoeSpec


def phimoe(config: ModelConfig) -> MoeSpec:
    jitter = config["router_jitter_noise"]
    return MoeSpec(top_k=config.top_k, activation=config.activation, chooses_by_logits=True, jitter=jitter)


SPECS = {"phimoe": phimoe}
