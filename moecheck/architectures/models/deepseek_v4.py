"""DeepSeek V4: scores of sqrt(softplus), clamped experts, and first layers that route by token id."""

from collections.abc import Sequence
from typing import Any

from moecheck.architectures.cutting import cut_config
from moecheck.architectures.shapes import renamed
from moecheck.architectures.spec import ModelConfig, MoeSpec, Shapes, TensorNames
from moecheck.formats.config import Config
from moecheck.formats.names import EXPERT_DTYPES

NAMES = TensorNames(bias=("gate.e_score_correction_bias", "gate.bias"), token_table=("gate.tid2eid",))
# The defaults of transformers' class, which servers use too. The re-export leaves these out.
DEFAULTS = {"routed_scaling_factor": 1.5, "swiglu_limit": 10.0, "num_hash_layers": 3}
PUBLISHED_NAMES = {
    r"^model\.": "",
    r"^hc_head\.hc_": "hc_head_",
    r"^embed_tokens\.": "embed.",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def deepseek_v4(config: ModelConfig) -> MoeSpec:
    settings = {key: config.get(key, default) for key, default in DEFAULTS.items()}
    kinds = config.get("mlp_layer_types")
    return MoeSpec(
        top_k=config.top_k,
        scoring=config.get("scoring_func", "sqrtsoftplus"),
        renormalize=config.get("norm_topk_prob", True),
        hash_layers=kinds.count("hash_moe") if kinds else settings["num_hash_layers"],
        routed_scale=settings["routed_scaling_factor"],
        activation=config.activation,
        limit=settings["swiglu_limit"],
        shared_limit=settings["swiglu_limit"],
        names=NAMES,
        cut=_cut,
        as_published=_as_published,
    )


def deepseek_ref(config: ModelConfig) -> MoeSpec:
    """SGLang's re-export, with its experts in fp8."""
    settings = {"model_type": "deepseek_v4", "expert_dtype": config.get("expert_dtype", EXPERT_DTYPES["deepseek_ref"])}
    return deepseek_v4(config).but(settings=settings)


def _cut(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    hash_layers = deepseek_v4(ModelConfig(config)).hash_layers
    return cut_config(config, numbers) | {"num_hash_layers": sum(number < hash_layers for number in numbers)}


def _as_published(shapes: Shapes) -> Shapes:
    return renamed(shapes, PUBLISHED_NAMES)


SPECS = {"deepseek_v4": deepseek_v4, "deepseek_ref": deepseek_ref}
