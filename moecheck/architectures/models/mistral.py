"""Mistral Large 3 and Small 4: DeepSeek's layers under a softmax router. The config may be a params.json."""

from moecheck.architectures.shapes import one_matrix_each
from moecheck.architectures.spec import ModelConfig, MoeSpec, Shapes
from moecheck.formats.config import GROUPS, ROUTED_SCALE, TOP_GROUPS


def mistral4(config: ModelConfig) -> MoeSpec:
    """A params.json has no class to give defaults. These are transformers' and the servers'."""
    return MoeSpec(
        top_k=config.top_k,
        renormalize=config.get("norm_topk_prob", True),
        groups=config.get(GROUPS) or 1,
        top_groups=config.get(TOP_GROUPS) or 1,
        routed_scale=config.get(ROUTED_SCALE) or 1.0,
        activation=config.get(("hidden_act", "activation"), "silu"),
        as_published=_as_published,
    )


def _as_published(shapes: Shapes) -> Shapes:
    return one_matrix_each(shapes, {name: f"{name}_proj" for name in ("gate", "up", "down")})


SPECS = {"mistral4": mistral4}
