"""Mistral Large 3 and Small 4: DeepSeek's layers under a softmax router. The config may be a params.json."""

from moecheck.architectures.models.deepseek_v3 import grouped
from moecheck.architectures.shapes import one_matrix_each
from moecheck.architectures.spec import ModelConfig, MoeSpec, Shapes


def mistral4(config: ModelConfig) -> MoeSpec:
    return grouped(config).but(renormalize=config.get("norm_topk_prob", True), as_published=_as_published)


def _as_published(shapes: Shapes) -> Shapes:
    return one_matrix_each(shapes, {name: f"{name}_proj" for name in ("gate", "up", "down")})


SPECS = {"mistral4": mistral4}
