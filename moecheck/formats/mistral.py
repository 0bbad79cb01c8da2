"""Mistral's own repositories, in transformers' words: the names of their tensors, and their quantization."""

import re
from collections.abc import Mapping
from typing import Any

WEIGHTS_FILE = "consolidated.safetensors"
OUTSIDE_LAYERS = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
LAYER = re.compile(r"^(layers\.)(\d+)(?=\.)")
OTHER_MEDIA = ("vision_encoder", "multimodal")  # sections of params.json
IN_MLP = ("experts", "gate", "shared_experts")
STEPS = {
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "wq_a": "q_a_proj",
    "q_a_norm": "q_a_layernorm",
    "wq_b": "q_b_proj",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "kv_a_norm": "kv_a_layernorm",
    "wkv_b": "kv_b_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "qscale_weight": "weight_scale",
    "qscale_act": "input_scale",
}


def usual_name(key: str) -> str:
    first, *rest = key.split(".")
    if first != "layers":
        return ".".join([OUTSIDE_LAYERS.get(first, first), *(STEPS.get(step, step) for step in rest)])
    number, *rest = rest
    block = ["mlp"] if rest[0] in IN_MLP else []
    return ".".join(["model.layers", number, *block, *(STEPS.get(step, step) for step in rest)])


def own_name(key: str) -> str:
    """The other way round. Servers take a scale under either name."""
    steps = {usual: own for own, usual in STEPS.items() if not own.startswith("qscale")}
    for own, usual in OUTSIDE_LAYERS.items():
        if key.startswith(f"{usual}."):
            return own + key.removeprefix(usual)
    if not key.startswith("model.layers."):
        return key
    number, *rest = key.removeprefix("model.layers.").split(".")
    if rest[0] == "mlp" and rest[1] in IN_MLP:
        rest = rest[1:]
    return ".".join(["layers", number, *(steps.get(step, step) for step in rest)])


def is_of_text_model(own_key: str) -> bool:
    return own_key.partition(".")[0] in ("layers", *OUTSIDE_LAYERS)


def cut_params(params: Mapping[str, Any], depth: int) -> dict[str, Any]:
    """Of the text model alone, with so many layers, which all have experts."""
    sparse = {"first_k_dense_replace": 0, "route_every_n": 1}
    moe = {key: sparse.get(key, value) for key, value in params["moe"].items()}
    text_model = {key: value for key, value in params.items() if key not in OTHER_MEDIA}
    return text_model | {"n_layers": depth, "moe": moe}


def usual_quantization(params: Mapping[str, Any]) -> Mapping[str, Any] | None:
    stated = params.get("quantization") or params.get("quantization_config")
    if not stated or stated.get("qformat_weight") != "fp8_e4m3":
        return stated
    is_static = stated.get("qscheme_act") in (None, "TENSOR")
    usual: dict[str, Any] = {"quant_method": "fp8", "activation_scheme": "static" if is_static else "dynamic"}
    if stated.get("qscheme_weight") == "BLOCK":
        usual["weight_block_size"] = [stated.get("block_size_out", 128), stated.get("block_size_in", 128)]
    return usual
