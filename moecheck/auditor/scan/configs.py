"""Comparing a checkpoint's config with its original's, whichever transformers versions wrote them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.auditor.scan.inventory import Inventory
from moecheck.causes import Cause
from moecheck.formats import config as names
from moecheck.formats.config import Config

# Settings for training, other media, drafters and bookkeeping.
HARMLESS = re.compile(
    r"^_|^output_|^return_|version|name_or_path|auto_map|architectures|label|dtype|quant|compression|cache|dropout"
    r"|loss|aux|jitter|noise|initializer|rescale_prenorm|implementation|kernels|overlap|pretraining_tp|ep_size|_plan$"
    r"|vision|image|img_|video|audio|media|projector|mtp|nextn|(bos|pad|sep)_token|cross_attention|chunk_size_feed"
    r"|penalty|beam|do_sample|early_stopping|no_repeat|^(max|min)_length|^top_[kp]$|typical_p|^temperature|^is_(en|de)coder"
)
# Settings that change what the text model computes. One that matches neither gets a warning.
DECISIVE = re.compile(
    r"expert|moe|rout|topk|scoring|group$|dense|sparse|rope|rotary|norm|eps|(^|_)act(ivation)?(_|$)|swiglu|clip"
    r"|layer|head|hidden|intermediate|vocab_size|_dim$|_rank$|window|attn|attention|bias|scal|multiplier|softcap"
    r"|mamba|ssm|conv_|index_|mla_|hybrid|^hc_"
)
# Engines read these even where transformers' class has no default for them, so none may be dropped.
NEVER_DROPPED = re.compile(
    r"num_experts_per_tok|routed_scaling_factor|norm_topk_prob|scoring_func|topk_method|n_group|topk_group"
    r"|hidden_act|swiglu_limit"
)
SYNONYMS = {
    name: usual
    for usual, spellings in {
        "num_experts": names.EXPERTS,
        "num_experts_per_tok": names.TOP_K,
        "routed_scaling_factor": names.ROUTED_SCALE,
        "rms_norm_eps": names.NORM_EPS,
        "n_group": names.GROUPS,
        "topk_group": names.TOP_GROUPS,
        "norm_topk_prob": ("moe_renormalize",),
        "hidden_act": ("hidden_activation",),
        "num_attention_heads": ("n_heads",),
        "num_key_value_heads": ("n_kv_heads",),
    }.items()
    for name in spellings
}
SAME_VALUES = {"swish": "silu", "mrope": "default", "mamba": "linear_attention", "attention": "full_attention"}
ROPE_SPELLINGS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "yarn")
ROPE_DEFAULTS = {"rope_type": "default", "partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
JUDGED_APART = ("model_type", "tie_word_embeddings")

Settings = dict[str, list[Any]]  # by its usual name, each value that a setting has under any of its names


class ConfigComparison:
    def __init__(self, own: Inventory, original: Inventory) -> None:
        self.deviations: list[Deviation] = []
        self.unjudged: list[str] = []  # settings that differ, with no way to tell whether that matters
        self._is_same_type = _model_type(own) == _model_type(original)
        self._compare_types(own, original)
        self._compare_tying(own, original)
        stated, right = _settings(own.config), _settings(original.config)
        differing = _differing(stated, right)
        if any(map(DECISIVE.search, differing)) and own.completed_config and original.completed_config:
            stated, right = _settings(own.completed_config), _settings(original.completed_config)
            differing = _differing(stated, right)
        for name in differing:
            if self._is_a_fault(name, stated, right):
                self._differs(name, _shown(stated.get(name)), _shown(right.get(name)))
            else:
                self.unjudged.append(name)

    def _is_a_fault(self, name: str, stated: Settings, right: Settings) -> bool:
        if not DECISIVE.search(name):
            return False
        if name in stated and name in right:
            return True
        if not self._is_same_type:  # each has its own names and defaults
            return False
        if name.startswith("rope.") and name != "rope.rope_theta":
            return True
        return name in right and bool(NEVER_DROPPED.fullmatch(name) or name == "rope.rope_theta")

    def _compare_types(self, own: Inventory, original: Inventory) -> None:
        stated, right = _model_type(own), _model_type(original)
        if stated.startswith(right) or right.startswith(stated):  # as a text model's does, with its multimodal one's
            return
        if own.completed_config is None or original.completed_config is None:
            self.unjudged.append("model_type")
        elif own.completed_config["model_type"] != original.completed_config["model_type"]:
            self._differs("model_type", stated, right)

    def _compare_tying(self, own: Inventory, original: Inventory) -> None:
        """Quantizers untie a head on purpose. It is then compared with the original's embeddings."""
        if own.config.get("tie_word_embeddings") == original.config.get("tie_word_embeddings"):
            return
        if own.is_tied and not original.is_tied:
            self._differs("tie_word_embeddings", "true", "false")

    def _differs(self, name: str, stated: str, right: str) -> None:
        detail = f"{name} is {stated}, and the original's is {right}"
        self.deviations.append(Deviation(NO_LAYER, "checkpoint", Cause.CONFIG_DIFFERS, detail))


def _model_type(model: Inventory) -> str:
    return model.model_type.removesuffix("_text")


def _settings(config: Config) -> Settings:
    plain = {name: value for name, value in config.items() if name not in (*ROPE_SPELLINGS, *JUDGED_APART)}
    if config.get("use_sliding_window") is False:
        plain |= {"sliding_window": None, "max_window_layers": None}
    settings: Settings = defaultdict(list)
    for name, value in _flattened(plain | {"rope": _rope(config)}):
        values = settings[SYNONYMS.get(name, name)]
        if value not in values:
            values.append(value)
    return {name: sorted(values, key=str) for name, values in settings.items()}


def _rope(config: Config) -> dict[str, Any]:
    """transformers 5 has in rope_parameters what version 4 had in rope_scaling and beside it."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if isinstance(config.get("yarn"), Mapping):  # Mistral's params.json
        given = {"rope_type": "yarn", **config["yarn"]}
    if not isinstance(given, Mapping):
        return {"rope_type": given}
    by_layer_type = {name: value for name, value in given.items() if isinstance(value, Mapping)}
    if by_layer_type:
        return {name: _rope({"rope_parameters": value}) for name, value in by_layer_type.items()}
    rope: dict[str, Any] = dict(ROPE_DEFAULTS)
    if isinstance(config.get("rotary_dim"), int) and isinstance(config.get("head_dim"), int) and config["head_dim"]:
        rope["partial_rotary_factor"] = config["rotary_dim"] / config["head_dim"]
    beside = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    for source in (beside, {"rope_type": given.get("type")}, given):
        rope |= {name: value for name, value in source.items() if value is not None and name != "type"}
    if config.get("qk_rope_head_dim"):  # which says the same of latent attention
        del rope["partial_rotary_factor"]
    return rope


def _flattened(settings: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if HARMLESS.search(name):
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _usual(value)


def _usual(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_usual(entry) for entry in value]
    if isinstance(value, str):
        return SAME_VALUES.get(value, value)
    if isinstance(value, float) and value >= 1e308:  # JSON has no infinity, so writers differ
        return math.inf
    return value


def _differing(stated: Settings, right: Settings) -> list[str]:
    """A setting that one lacks and the other has as null is the same."""
    return sorted(name for name in stated | right if stated.get(name, [None]) != right.get(name, [None]))


def _shown(values: list[Any] | None) -> str:
    if values is None:
        return "not stated"
    return " and ".join(json.dumps(value, default=str)[:60] for value in values)
