"""A checkpoint's quantization, named from its config.json alone, so that every engine names it alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StoredFormat:
    quant: str = "none"  # of the experts' weights; a --quant name where there is one
    activations: str | None = None
    kv_cache: str | None = None


def stored_format(quantization_config: Mapping[str, Any] | None) -> StoredFormat:
    config = quantization_config or {}
    method = str(config.get("quant_method", "")).lower()
    kv_cache = _name(config["kv_cache_scheme"]) if isinstance(config.get("kv_cache_scheme"), Mapping) else None
    stated = (config.get("config_groups") or {}).values()
    if groups := [group for group in stated if isinstance(group, Mapping) and group.get("weights")]:
        group = min(groups, key=_distance_from_experts)
        activations = group.get("input_activations")
        return StoredFormat(_name(group["weights"], True), _name(activations) if activations else None, kv_cache)
    if method == "fp8":
        return StoredFormat("fp8-block" if config.get("weight_block_size") else "fp8", "fp8", kv_cache)
    if method in ("awq", "gptq"):
        return StoredFormat(f"int{config.get('bits', 4)}", None, kv_cache)
    return StoredFormat(str(config.get("quant_algo") or method or "none").lower(), None, kv_cache)


def _distance_from_experts(group: Mapping[str, Any]) -> int:
    targets = str(group.get("targets")).replace("shared_expert", "")
    return 0 if "expert" in targets else 1 if "Linear" in targets else 2


def _name(arguments: Mapping[str, Any], is_weights: bool = False) -> str:
    bits = arguments.get("num_bits", 8)
    if arguments.get("type", "int") == "int":
        return f"int{bits}"
    if arguments.get("group_size") == 32:
        return f"mxfp{bits}"
    if bits != 8:
        return f"nvfp{bits}"
    return "fp8-block" if is_weights and arguments.get("strategy") == "block" else "fp8"
