"""DeepSeek V4: dense matrices in block fp8, beside routed experts in the format that `expert_dtype` names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moecheck.formats.fp8 import Fp8
from moecheck.formats.matrix import FP8_DTYPES, Scheme, StoredMatrix, Unreadable
from moecheck.formats.modelopt import ModelOpt
from moecheck.formats.modules import ROUTED_EXPERTS

# The config lists no exceptions: its loaders know them. These are DeepSeek's names, and transformers'.
NEVER_QUANTIZED = ("embed", "embed_tokens", "head", "lm_head", "gate", "weights_proj")
QUANTIZED_IN_COMPRESSOR = ("q_b_proj",)  # the indexer's, which transformers keeps there


class DeepseekV4(Fp8):
    parts = (*Fp8.parts, "weight_scale_2")

    def __init__(self, stated: Mapping[str, Any]) -> None:
        expert_dtype = stated.get("expert_dtype", "fp4")
        if expert_dtype not in ("fp4", "fp8"):
            raise Unreadable(f"with fp8 attention and {expert_dtype} experts")
        self.has_fp4_experts = expert_dtype == "fp4"
        # Beside FP4 experts the dense scales are e8m0 too, so they can only be powers of two.
        super().__init__({**stated, "scale_fmt": "ue8m0"} if self.has_fp4_experts else stated)
        self.requantized = _requantized(stated)

    def scheme(self, module: str) -> Scheme | None:
        *parents, name = module.split(".")
        if name in NEVER_QUANTIZED or ("compressor" in parents and name not in QUANTIZED_IN_COMPRESSOR):
            return None
        scheme = super().scheme(module)
        if scheme is None or not ROUTED_EXPERTS.search(module):
            return scheme
        if self.requantized and (requantized := self.requantized.scheme(module)):
            return requantized
        return Scheme("mxfp4", 32, inputs=scheme.inputs) if self.has_fp4_experts else scheme

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        if self.requantized and scheme.name == "nvfp4":
            return self.requantized.matrix(scheme, parts)
        weight = parts["weight"]
        if scheme.name == "mxfp4" and weight.dtype in FP8_DTYPES:
            raise ValueError('it is in fp8, so config.json must state "expert_dtype": "fp8"')
        if scheme.name == "mxfp4" and weight.element_size() == 1:
            weight = weight.view(torch.uint8)
        return super().matrix(scheme, {**parts, "weight": weight})


def _requantized(stated: Mapping[str, Any]) -> ModelOpt | None:
    """NVIDIA's NVFP4 experts. What its `ignore` lists stays as DeepSeek stored it, and is not unquantized."""
    layers = stated.get("quantized_layers") or {}
    algorithms = {entry["quant_algo"] for entry in layers.values()} or {stated.get("moe_quant_algo")}
    if algorithms == {None}:
        return None
    if others := algorithms - {"NVFP4", "W4A16_NVFP4"}:
        raise Unreadable(f"with fp8 attention and experts in ModelOpt's {min(map(str, others))}")
    return ModelOpt({**stated, "quant_algo": min(algorithms)})
