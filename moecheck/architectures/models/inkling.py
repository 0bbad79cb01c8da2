"""Inkling's."""

from moecheck.architectures.spec import ModelConfig, MoeSpec, TensorNames
from moecheck.formats.config import ExpertStorage

STORAGE = ExpertStorage(stacks={"experts.w13_weight": "gate_up", "experts.w2_weight": "down"}, is_interleaved=True)


def inkling(config: ModelConfig) -> MoeSpec:
    reason = "it normalises the weights together with the shared experts'"
    return MoeSpec(top_k=config.top_k, activation=config.activation, unknown_router=reason)


def inkling2(config: ModelConfig) -> MoeSpec:
    return MoeSpec(
        top_k=config.top_k,
        scoring=config.get("scoring_func", "sigmoid"),
        fp32_logits=True,
        fp32_router=True,
        routed_scale=config["route_scale"],
        gate_cap=config["mlp_gate_softcap"],
        up_cap=config["mlp_up_softcap"],
        names=TensorNames(bias=("gate.e_score_correction_bias", "gate.bias")),
        storage=STORAGE,
    )


SPECS = {"inkling_text": inkling, "inkling2_text": inkling2, "inkling2_loop_text": inkling2}
