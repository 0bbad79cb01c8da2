"""`quant_method: fp8`: DeepSeek's blocks of 128 x 128, or one scale for each tensor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from moecheck.formats.activations import Scaling
from moecheck.formats.matrix import (
    Family,
    Inputs,
    Scheme,
    StoredMatrix,
    Unreadable,
    input_peak,
    is_listed,
    unpacked_or_fp4,
)


class Fp8(Family):
    parts = ("weight_scale_inv", "weight_scale", "input_scale", "activation_scale")
    stacked_parts = {"scale_inv": "weight_scale_inv", "activation_scale": "activation_scale"}

    def __init__(self, stated: Mapping[str, Any]) -> None:
        if stated.get("expert_dtype", "fp8") != "fp8":
            raise Unreadable(f"with fp8 attention and {stated['expert_dtype']} experts")
        self._ignored = [*(stated.get("modules_to_not_convert") or ()), *(stated.get("ignored_layers") or ())]
        rows, columns = stated.get("weight_block_size") or (1, None)
        scaling = Scaling(group=columns, stored="ceil" if stated.get("scale_fmt") == "ue8m0" else "float")
        inputs = Inputs("fp8", Scaling("static") if stated.get("activation_scheme") == "static" else scaling)
        self._scheme = Scheme("fp8-block" if columns else "fp8", columns, rows, inputs=inputs, per_tensor=not columns)

    def scheme(self, module: str) -> Scheme | None:
        return None if is_listed(module, self._ignored) else self._scheme

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        # Despite its name, weight_scale_inv multiplies.
        scale = parts["weight_scale" if "weight_scale" in parts else "weight_scale_inv"]
        peak = input_peak(scheme, parts.get("input_scale", parts.get("activation_scale")))
        return replace(unpacked_or_fp4(scheme, parts["weight"], scale), input_peak=peak)
