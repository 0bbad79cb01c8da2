"""Mistral Large 3 and Small 4: DeepSeek's layers under a softmax router. The config may be a params.json."""

from moecheck.architectures.models.deepseek_v3 import grouped
from moecheck.architectures.spec import ModelConfig, MoeSpec


def mistral4(config: ModelConfig) -> MoeSpec:
    return grouped(config).but(renormalize=config.get("norm_topk_prob", True))


SPECS = {"mistral4": mistral4}
