"""gpt-oss: biases everywhere, a clamped gate, and rows of gate and up that alternate."""

from moecheck.architectures.spec import ModelConfig, MoeSpec
from moecheck.formats.config import ExpertStorage


def gpt_oss(config: ModelConfig) -> MoeSpec:
    return MoeSpec(
        top_k=config.top_k,
        alpha=config.get("swiglu_alpha", 1.702),
        up_offset=1.0,
        limit=config.get("swiglu_limit", 7.0),
        storage=ExpertStorage(is_interleaved=True),
        has_transposed_stacks=True,
        has_expert_bias=True,
    )


SPECS = {"gpt_oss": gpt_oss}
