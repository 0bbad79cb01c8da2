"""Ergo: experts with no gate, and a norm after each."""

from moecheck.architectures.spec import ModelConfig, MoeSpec, TensorNames
from moecheck.formats.config import ExpertStorage

NAMES = TensorNames(
    router=("gate.linear.weight",),
    transposed_router=("gate_kernel",),
    bias=("gate.e_score_correction_bias", "router_bias"),
    expert_norm=("experts.post_expert_norm.weight", "expert_output_norm.scale"),
)


def ergo(config: ModelConfig) -> MoeSpec:
    """Its logits are in fp32, but its weights are rounded to the model's dtype."""
    return MoeSpec(
        top_k=config.top_k,
        scoring="sigmoid",
        fp32_router=True,
        routed_scale=config["moe_routed_scaling_factor"],
        activation="relu2",
        norm_eps=config["rms_norm_eps"],
        names=NAMES,
        storage=ExpertStorage(stacks={"up_proj": "up", "down_proj": "down"}),
        has_transposed_stacks=True,
        unknown_block="its shared expert has a norm of its own",
    )


SPECS = {"ergo": ergo}
