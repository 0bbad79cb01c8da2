"""Quantization of the rows that go into an expert's matrices, simulated in fp32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_MAX = 448.0
MIN_SCALE = 1e-30

# Whose largest value sets a scale. "expert" and "call" are one tensor: an expert's rows, or all the rows of a call.
# "static" is the checkpoint's scale for the expert, and "layer" the largest of those in the layer.
Scope = Literal["token", "expert", "call", "static", "layer"]
SCOPE_WORDS = {
    "token": "a scale for each token",
    "expert": "a scale for each tensor (an expert's rows)",
    "call": "a scale for each tensor (a call's rows)",
    "static": "the checkpoint's static scales",
    "layer": "the largest of the checkpoint's static scales",
}


@dataclass(frozen=True)
class Scaling:
    """How a kernel chooses its scales."""

    scope: Scope = "token"
    group: int | None = None  # values of a row that share a scale
    # How a scale is stored. "fp8" is NVFP4's, under a global scale of `scope`. The others are powers of two: rounded
    # up, or as the MX formats take it from the largest value's exponent, before or after rounding that value.
    stored: Literal["float", "fp8", "ceil", "mx", "mx-rounded"] = "float"
    zero_point: bool = False

    @property
    def depends_on_call(self) -> bool:
        return self.scope in ("expert", "call")

    @property
    def is_static(self) -> bool:
        return self.scope in ("static", "layer")

    def __str__(self) -> str:
        words = f"a scale for each {self.group} values" if self.group else SCOPE_WORDS[self.scope]
        if self.stored == "fp8":
            words += f" in fp8, under {SCOPE_WORDS[self.scope]}"
        elif self.stored != "float":
            words += ", a power of two"
        return f"{words}, with a zero point" if self.zero_point else words


@dataclass(frozen=True)
class ActivationFormat:
    name: str
    bits: int
    largest: float
    nearest: Callable[[Tensor], Tensor]
    scalings: tuple[Scaling, ...]  # those that kernels are known to use, the usual one first

    def round_trip(
        self, rows: Tensor, scaling: Scaling | None = None, peak: Tensor | None = None, headroom: Tensor | float = 1.0
    ) -> Tensor:
        """Quantizes and dequantizes rows [n, width].

        `peak` [n, 1, 1] is the largest value of a scope wider than a token. A scale that is `headroom` times too large
        rounds as coarsely, but to other values.
        """
        scaling, width = scaling or self.scalings[0], rows.shape[1]
        size = min(scaling.group or width, width)
        groups = F.pad(rows, (0, -width % size)).unflatten(1, (-1, size))
        if scaling.zero_point:
            return self._with_zero_point(groups, headroom).flatten(1)[:, :width]
        scale = self._scale(groups.abs().amax(dim=2, keepdim=True), scaling, peak).clamp(min=MIN_SCALE) * headroom
        values = self.nearest((groups / scale).clamp(-self.largest, self.largest))
        return (values * scale).flatten(1)[:, :width]

    def _scale(self, group_peaks: Tensor, scaling: Scaling, peak: Tensor | None) -> Tensor:
        if scaling.stored == "fp8":
            peak = group_peaks.amax(dim=1, keepdim=True) if peak is None else peak
            unit = (peak / (FP8_MAX * self.largest)).clamp(min=MIN_SCALE)
            return nearest_fp8((group_peaks / self.largest / unit).clamp(max=FP8_MAX)) * unit
        peak = group_peaks if peak is None else peak
        if scaling.stored == "float":
            return peak / self.largest
        if scaling.stored == "ceil":
            return (peak / self.largest).log2().ceil().exp2()
        if scaling.stored == "mx-rounded":
            peak = peak * (2 / 1.75)  # from 1.75 times a power of two, it rounds up to the next
        return (peak.log2().floor() - (int(self.largest).bit_length() - 1)).exp2()

    def _with_zero_point(self, groups: Tensor, headroom: Tensor | float) -> Tensor:
        low, high = groups.amin(dim=2, keepdim=True).clamp(max=0), groups.amax(dim=2, keepdim=True).clamp(min=0)
        steps = 2**self.bits - 1
        scale = ((high - low) / steps).clamp(min=MIN_SCALE) * headroom
        zero = (-low / scale).round()
        return (((groups / scale).round() + zero).clamp(0, steps) - zero) * scale


def nearest_fp8(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).float()


def _nearest_fp4(values: Tensor) -> Tensor:
    step = torch.exp2(values.abs().clamp(min=1).log2().floor() - 1)
    return (values / step).round() * step


_FLOAT_SCALES = (
    Scaling(),
    *(Scaling(group=group) for group in (128, 64, 32)),
    Scaling("expert"),
    Scaling("call"),
    Scaling("static"),
    Scaling("layer"),
)
_INTEGER = (*_FLOAT_SCALES, Scaling(stored="ceil"), Scaling(zero_point=True), Scaling(group=128, zero_point=True))
# Any power of two gives fp8 the same values, short of underflow, so one group size stands for all.
_FP8 = (*_FLOAT_SCALES, Scaling(group=128, stored="ceil"), Scaling(group=32, stored="mx"))
_NVFP4 = (
    Scaling(group=16),
    Scaling("token", 16, "fp8"),
    Scaling("expert", 16, "fp8"),
    Scaling("call", 16, "fp8"),
    Scaling("static", 16, "fp8"),
    Scaling("layer", 16, "fp8"),
)
_MXFP8 = (Scaling(group=32, stored="ceil"), Scaling(group=32, stored="mx"))
_MXFP4 = (Scaling(group=32, stored="mx"), Scaling(group=32, stored="mx-rounded"), Scaling(group=32, stored="ceil"))

ACTIVATION_FORMATS = {
    activation_format.name: activation_format
    for activation_format in (
        ActivationFormat("int8", 8, 127, torch.round, _INTEGER),
        ActivationFormat("fp8", 8, FP8_MAX, nearest_fp8, _FP8),
        ActivationFormat("int4", 4, 7, torch.round, _INTEGER),
        ActivationFormat("nvfp4", 4, 6, _nearest_fp4, _NVFP4),
        ActivationFormat("mxfp4", 4, 6, _nearest_fp4, _MXFP4),
        ActivationFormat("mxfp8", 8, FP8_MAX, nearest_fp8, _MXFP8),
    )
}
