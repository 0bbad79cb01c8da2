"""One name for each precision, so that every engine and every checkpoint family names it alike."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moecheck.formats.modules import Listed

# Servers' and torch's spellings. A method that rounds a model's weights otherwise, as fp8_per_channel, keeps its name.
ALIASES = {
    "fp8": ("fp8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz", "fp8_per_tensor"),
    "fp8_e5m2": ("float8_e5m2",),
    "fp8-block": ("fp8_per_block",),
    "int8": ("experts_int8", "int8_per_channel_weight_only", "w8a8_int8"),
    "nvfp4": ("modelopt_fp4", "nvfp4_per_token", "nvfp4_online"),
    "mxfp4": ("gpt_oss_mxfp4",),
}
UNQUANTIZED = {"none", "auto", "float32", "float16", "bfloat16", "fp32", "fp16", "bf16", "f32", "f16"}
# ModelOpt's quant_algo: weights, activations.
MODELOPT = {
    "fp8": ("fp8", "fp8"),
    "fp8_per_channel_per_token": ("fp8", "fp8"),
    "fp8_pb_wo": ("fp8-block", "fp8"),
    "fp8_block_scales": ("fp8-block", "fp8"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "w4a16_nvfp4": ("nvfp4", None),
    "w4a16_awq": ("int4", None),
    "w4a8_awq": ("int4", "fp8"),
    "w8a16": ("int8", None),
    "w8a8_sq_per_channel": ("int8", "int8"),
}
# By model_type, where DeepSeek V4's config.json states no expert_dtype. SGLang's re-exports in fp8 are deepseek_ref.
EXPERT_DTYPES = {"deepseek_v4": "fp4", "deepseek_ref": "fp8"}
TYPICAL_EXPERT = "model.layers.3.mlp.experts.0.down_proj"


@dataclass(frozen=True)
class StoredFormat:
    quant: str = "none"  # of the experts' weights; a --quant name where there is one
    activations: str | None = None
    kv_cache: str | None = None
    method: str = field(default="", compare=False)  # the checkpoint's own word for it


def format_name(spelling: str | None) -> str | None:
    """The name of a format of weights, activations or KV cache. None if it is no quantization."""
    name = (spelling or "none").lower()
    if name in UNQUANTIZED:
        return None
    return next((known for known, aliases in ALIASES.items() if name in aliases), name)


def with_expert_dtype(quantization_config: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSeek V4 states its experts' format in `config`, apart from the rest."""
    expert_dtype = config.get("expert_dtype") or EXPERT_DTYPES.get(str(config.get("model_type")))
    if not expert_dtype:
        return dict(quantization_config)
    return {"expert_dtype": expert_dtype, **quantization_config}


def is_deepseek_v4(quantization_config: Mapping[str, Any]) -> bool:
    method = str(quantization_config.get("quant_method")).lower()
    has_own_experts = "expert_dtype" in quantization_config or "moe_quant_algo" in quantization_config
    return method == "deepseek_v4_fp8" or (method == "fp8" and has_own_experts)


def stored_format(quantization_config: Mapping[str, Any] | None) -> StoredFormat:
    """What a checkpoint's configuration says of its quantization."""
    config = quantization_config or {}
    method = str(config.get("quant_algo") or config.get("quant_method") or "").lower()
    quant, activations = _weights_and_activations(config, method)
    return StoredFormat(quant, activations, _kv_cache(config), method)


def _weights_and_activations(config: Mapping[str, Any], method: str) -> tuple[str, str | None]:
    if layers := config.get("quantized_layers"):  # ModelOpt's mixed precision
        of_experts = [entry for name, entry in layers.items() if ".experts" in name] or layers.values()
        method = Counter(str(entry.get("quant_algo")).lower() for entry in of_experts).most_common(1)[0][0]
    if (layers or "quant_algo" in config) and method in MODELOPT:
        return MODELOPT[method]
    if (of_experts_alone := str(config.get("moe_quant_algo")).lower()) in MODELOPT:
        return MODELOPT[of_experts_alone]
    if is_deepseek_v4(config) and config.get("expert_dtype", "fp4") in ("fp4", "mxfp4"):
        return "mxfp4", "fp8"
    if method == "quark":
        return _of_quark(config)
    stated = (config.get("config_groups") or {}).values()
    if groups := [group for group in stated if isinstance(group, Mapping) and group.get("weights")]:
        group = min(groups, key=_distance_from_experts)
        activations = group.get("input_activations")
        return scheme_name(group["weights"], is_weights=True), scheme_name(activations) if activations else None
    if method in ("fp8", "deepseek_v4_fp8") and config.get("weight_block_size"):
        return "fp8-block", "fp8"
    if method in ("awq", "gptq"):
        return f"int{config.get('bits', 4)}", None
    return MODELOPT.get(method, (method or "none", None))


def _of_quark(config: Mapping[str, Any]) -> tuple[str, str | None]:
    by_name = config.get("layer_quant_config") or {}
    of_experts = [settings for name, settings in by_name.items() if _names_routed_experts(name)]
    of_linear = (config.get("layer_type_quant_config") or {}).get("Linear")
    settings = next(iter(of_experts), of_linear or config.get("global_quant_config") or {})
    weights, inputs = settings.get("weight"), settings.get("input_tensors")
    return quark_name(weights) if weights else "quark", quark_name(inputs) if inputs else None


def _names_routed_experts(name: str) -> bool:
    if "mtp" in name:
        return False
    return "experts" in name.replace("shared_experts", "") or TYPICAL_EXPERT in Listed([name])


def quark_name(stated: Mapping[str, Any] | list[Mapping[str, Any]]) -> str:
    """Of one tensor's settings. A list has a step for each level of scales."""
    if isinstance(stated, list):
        is_nvfp4 = (stated[0].get("dtype"), stated[0].get("group_size")) == ("fp4", 16)
        return "nvfp4" if is_nvfp4 else "-".join(str(step.get("dtype")) for step in stated)
    name = format_name(stated.get("dtype")) or "none"
    if stated.get("group_size") == 32 and stated.get("scale_format") == "e8m0":
        return f"mx{name}"
    return "fp8-block" if name == "fp8" and stated.get("qscheme") == "per_block" else name


def _kv_cache(config: Mapping[str, Any]) -> str | None:
    if config.get("quant_method") == "quark":
        return "fp8" if (config.get("export") or {}).get("kv_cache_group") else None
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if isinstance(scheme, Mapping):
        return scheme_name(scheme)
    return format_name(scheme) if isinstance(scheme, str) else None


def _distance_from_experts(group: Mapping[str, Any]) -> int:
    targets = str(group.get("targets")).replace("shared_expert", "")
    if "expert" in targets:
        return 0
    return 1 if "Linear" in targets else 2


def scheme_name(arguments: Mapping[str, Any], is_weights: bool = False) -> str:
    bits = arguments.get("num_bits", 8)
    if arguments.get("type", "int") == "int":
        return f"int{bits}"
    if arguments.get("group_size") == 32:
        return f"mxfp{bits}"
    if bits != 8:
        return f"nvfp{bits}"
    return "fp8-block" if is_weights and arguments.get("strategy") == "block" else "fp8"
