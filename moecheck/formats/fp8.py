"""`quant_method: fp8`: DeepSeek's blocks of 128 x 128, or one scale for each tensor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from moecheck.formats.activations import Scaling
from moecheck.formats.matrix import Family, Inputs, Scheme, StoredMatrix, input_peak, unpacked_or_fp4
from moecheck.formats.modules import Listed

SCALES = ("weight_scale", "scale", "weight_scale_inv")  # all multiply, despite the last one's name


class Fp8(Family):
    parts: tuple[str, ...] = (*SCALES, "input_scale", "activation_scale")
    stacked_parts = {"scale_inv": "weight_scale_inv", "activation_scale": "activation_scale"}

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self._ignored = Listed([*(stated.get("modules_to_not_convert") or ()), *(stated.get("ignored_layers") or ())])
        rows, columns = stated.get("weight_block_size") or (1, None)
        scaling = Scaling(group=columns, stored="ceil" if stated.get("scale_fmt") == "ue8m0" else "float")
        inputs = Inputs("fp8", Scaling("static") if stated.get("activation_scheme") == "static" else scaling)
        self._scheme = Scheme("fp8-block" if columns else "fp8", columns, rows, inputs=inputs, per_tensor=not columns)

    def scheme(self, module: str) -> Scheme | None:
        return None if module in self._ignored else self._scheme

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        scale = parts[next((name for name in SCALES if name in parts), "weight_scale_inv")]
        peak = input_peak(scheme, parts.get("input_scale", parts.get("activation_scale")))
        return replace(unpacked_or_fp4(scheme, parts["weight"], scale), input_peak=peak)
