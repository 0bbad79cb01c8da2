"""Cohere's, whose attention and MLP run side by side, after one norm."""

from moecheck.architectures.spec import ModelConfig, MoeSpec


def cohere2(config: ModelConfig) -> MoeSpec:
    scoring = config["expert_selection_fn"]
    spec = MoeSpec(
        top_k=config.top_k,
        activation=config.activation,
        scoring=scoring,
        renormalize=scoring == "softmax" or config["norm_topk_prob"],
        chooses_by_logits=True,
        norms_in_layer=1,
    )
    if config["num_shared_experts"] and config["shared_expert_combination_strategy"] == "average":
        return spec.but(unknown_block="it averages the routed and the shared experts")
    return spec


SPECS = {"cohere2_moe": cohere2}
