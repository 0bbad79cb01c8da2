"""A text model's config with only some of its MoE layers, numbered from 0. A spec may add its model's own rules."""

from collections.abc import Sequence
from typing import Any

from moecheck.formats.config import Config

# Every layer that is kept has experts, and none only drafts tokens.
EVERY_LAYER_SPARSE = {
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"), 0),
    **dict.fromkeys(("num_nextn_predict_layers", "mtp_num_hidden_layers"), 0),
    **dict.fromkeys(("decoder_sparse_step", "moe_layer_freq", "moe_layer_interval"), 1),
}
NOT_BY_LAYER = ("architectures", "mlp_only_layers")


def cut_config(config: Config, numbers: Sequence[int]) -> dict[str, Any]:
    depth = config.get("num_hidden_layers") or 0
    lengths = (depth, depth + (config.get("num_nextn_predict_layers") or 0))
    cut = dict(config)
    for key, value in config.items():
        if isinstance(value, list) and depth and len(value) in lengths and _may_go_by_layer(key):
            cut[key] = [value[number] for number in numbers]
        elif key in EVERY_LAYER_SPARSE and isinstance(value, int):
            cut[key] = EVERY_LAYER_SPARSE[key]
    last = {"mlp_only_layers": [], "moe_layer_end_index": len(numbers) - 1}
    cut |= {key: value for key, value in last.items() if key in config}
    return cut | {"num_hidden_layers": len(numbers)}


def without(config: Config, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


def _may_go_by_layer(key: str) -> bool:
    return key not in NOT_BY_LAYER and "token" not in key
