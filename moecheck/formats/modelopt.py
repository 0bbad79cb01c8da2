"""NVIDIA ModelOpt's exports: NVFP4, MXFP8, FP8 and int8, alone or mixed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from moecheck.formats.activations import Scaling
from moecheck.formats.matrix import (
    MXFP8,
    Family,
    Inputs,
    Scheme,
    StoredMatrix,
    Unreadable,
    input_peak,
    scalar,
    unpacked_or_fp4,
)
from moecheck.formats.modules import Listed, usual_path

SCHEMES = {
    "NVFP4": Scheme("nvfp4", 16, inputs=Inputs("nvfp4", Scaling("static", 16, "fp8"))),
    "W4A16_NVFP4": Scheme("nvfp4", 16),
    "FP8": Scheme("fp8", inputs=Inputs("fp8", Scaling("static")), per_tensor=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", inputs=Inputs("fp8", Scaling())),
    # Weight-only by its name, but servers run it as they run DeepSeek's blocks.
    "FP8_PB_WO": Scheme("fp8-block", 128, 128, inputs=Inputs("fp8", Scaling(group=128))),
    "MXFP8": MXFP8,
    "W8A16": Scheme("int8"),
}


class ModelOpt(Family):
    parts = ("weight_scale", "weight_scale_2", "input_scale", "weight_scale_inv")
    stacked_parts = {part: part for part in parts}

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self._ignored = Listed(stated.get("exclude_modules") or stated.get("ignore"))
        self._algorithm = stated.get("quant_algo")
        # Of a mixed checkpoint. They are more exact than its config_groups.
        layers = stated.get("quantized_layers") or {}
        self._algorithms = {usual_path(name): entry["quant_algo"] for name, entry in layers.items()}
        if unknown := set(self._algorithms.values() or [self._algorithm]) - set(SCHEMES):
            raise Unreadable(f"with ModelOpt's {min(map(str, unknown))}")

    def scheme(self, module: str) -> Scheme | None:
        if not self._algorithms:
            return None if module in self._ignored else SCHEMES[str(self._algorithm)]
        module = usual_path(module)
        while module and module not in self._algorithms:
            module = module.rpartition(".")[0]
        return SCHEMES[self._algorithms[module]] if module else None

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        # MiniMax M3's MXFP8 matrices may keep their own name for it.
        is_renamed = scheme.name == "mxfp8" and "weight_scale_inv" in parts
        scale = parts["weight_scale_inv" if is_renamed else "weight_scale"]
        matrix = unpacked_or_fp4(scheme, parts["weight"], scale[:, 0, :, 0] if scale.ndim == 4 else scale)
        global_scale = 1 / scalar(parts["weight_scale_2"]) if scheme.name == "nvfp4" else None
        return replace(matrix, global_scale=global_scale, input_peak=input_peak(scheme, parts.get("input_scale")))
