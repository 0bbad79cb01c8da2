"""LongCat."""

from moecheck.architectures.spec import ModelConfig, MoeSpec


def longcat(config: ModelConfig) -> MoeSpec:
    reason = "it also chooses experts that return their input"
    scale = config["routed_scaling_factor"]
    return MoeSpec(top_k=config.top_k, activation=config.activation, routed_scale=scale, unknown_router=reason)


SPECS = {"longcat_flash": longcat}
