"""AFMoE, and the others with sigmoid scores and no groups."""

from moecheck.architectures.spec import ModelConfig, MoeSpec, TensorNames


def sigmoid(config: ModelConfig) -> MoeSpec:
    return MoeSpec(top_k=config.top_k, activation=config.activation, scoring="sigmoid")


def afmoe(config: ModelConfig) -> MoeSpec:
    return sigmoid(config).but(routed_scale=config["route_scale"])


def hy_v3(config: ModelConfig) -> MoeSpec:
    return sigmoid(config).but(routed_scale=config["router_scaling_factor"], fp32_logits=True, fp32_router=True)


def kolibri(config: ModelConfig) -> MoeSpec:
    names = TensorNames(bias=("gate.e_score_correction_bias", "../moe.router.expert_bias"))
    return sigmoid(config).but(
        renormalize=config["norm_topk_prob"], chooses_by_logits=True, fp32_logits=True, names=names
    )


def laguna(config: ModelConfig) -> MoeSpec:
    return sigmoid(config).but(
        routed_scale=config["moe_routed_scaling_factor"],
        scale_on_output=True,
        logit_cap=config["moe_router_logit_softcapping"],
    )


def lfm2(config: ModelConfig) -> MoeSpec:
    return sigmoid(config).but(renormalize=config["norm_topk_prob"], routed_scale=config["routed_scaling_factor"])


SPECS = {"afmoe": afmoe, "hy_v3": hy_v3, "kolibri1": kolibri, "kolibri1_1": kolibri, "laguna": laguna, "lfm2_moe": lfm2}
