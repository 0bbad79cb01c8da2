"""DeepSeek V2 and V3, and the many that took V3's router: sigmoid scores in fp32, a bias for the choice, and groups."""

from moecheck.architectures.spec import ModelConfig, MoeSpec
from moecheck.formats.config import GROUPS, ROUTED_SCALE, TOP_GROUPS


def grouped(config: ModelConfig) -> MoeSpec:
    return MoeSpec(
        top_k=config.top_k,
        groups=config[GROUPS] or 1,
        top_groups=config[TOP_GROUPS] or 1,
        routed_scale=config[ROUTED_SCALE] or 1.0,
        activation=config.activation,
    )


def like_v3(config: ModelConfig) -> MoeSpec:
    return grouped(config).but(
        scoring=config.get("scoring_func", "sigmoid"),
        renormalize=config["norm_topk_prob", "moe_renormalize"],
        fp32_logits=True,
        fp32_router=True,
    )


def v3(config: ModelConfig) -> MoeSpec:
    return like_v3(config).but(has_router_bias=True)


def v2(config: ModelConfig) -> MoeSpec:
    spec = grouped(config).but(renormalize=False, group_top_k=1, fp32_logits=True, fp32_router=True)
    return spec.but(groups=1, top_groups=1) if config["topk_method"] == "greedy" else spec


def kimi_k2(config: ModelConfig) -> MoeSpec:
    """The code that comes with it is V3's."""
    return v3(config).but(settings={"model_type": "deepseek_v3"})


def axk1(config: ModelConfig) -> MoeSpec:
    return like_v3(config).but(unknown_block="some engines run the layer's next norm in it")


def bailing(config: ModelConfig) -> MoeSpec:
    return like_v3(config).but(
        limit=config.get("expert_swiglu_limit_list"),
        shared_limit=config.get("share_expert_swiglu_limit_list"),
        limit_after_activation=True,
    )


def beam(config: ModelConfig) -> MoeSpec:
    return like_v3(config).but(scale_on_output=True)


def hy_v4(config: ModelConfig) -> MoeSpec:
    return like_v3(config).but(limit=config["swiglu_limit"])


SPECS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), v3),
    **dict.fromkeys(("axk2", "dots1", "dots3_note_text", "exaone_moe", "mimo_v2_flash", "minicpm5_moe"), like_v3),
    **dict.fromkeys(("param2moe", "sarvam_mla", "sarvam_moe", "solar_open"), like_v3),
    "deepseek_v2": v2,
    "kimi_k2": kimi_k2,
    "axk1": axk1,
    "bailing_hybrid": bailing,
    "beam": beam,
    "hy_v4": hy_v4,
}
