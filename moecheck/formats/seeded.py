"""A checkpoint that has no files: each tensor is drawn from its name when it is read, in the configured format."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.formats.activations import ACTIVATION_FORMATS, FP8_MAX, MIN_SCALE, nearest_fp8
from moecheck.formats.checkpoint import StoredCheckpoint
from moecheck.formats.matrix import Family, Scheme, StoredMatrix
from moecheck.formats.weights import WEIGHT_FORMATS

# A few of the experts' output channels are this much larger than the rest, as in trained models.
OUTLIERS, OUTLIER_FACTOR = 3, 100
BIAS_STD = 0.05
INPUT_PEAKS = {"first": 6.0, "down": 16.0}  # what calibration would find on the audit's seeded rows
LEAST_FP8 = 2**-9
MAX_ZERO_POINT = 2


class SeededCheckpoint(StoredCheckpoint):
    def __init__(
        self,
        name: str,
        family: Family | None,
        shapes: Mapping[str, tuple[int, ...]],
        of_experts: Collection[str],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`of_experts` are the keys of the routed experts' matrices, the only ones that are quantized."""
        self.name, self.family = name, family
        self.keys = {key: {"weight": key} for key in shapes}
        self._shapes, self._of_experts, self._dtype, self._device = shapes, of_experts, dtype, device

    def is_quantized(self, key: str) -> bool:
        return key in self._of_experts and self.scheme(key) is not None

    def stored_shape(self, key: str) -> list[int]:
        return list(self._shapes[key])

    def tensor(self, key: str) -> Tensor:
        return self.matrix(key).decoded() if self.is_quantized(key) else self._drawn(key).cpu()

    def matrix(
        self, key: str, expert: int | None = None, is_transposed: bool = False, device: torch.device | None = None
    ) -> StoredMatrix:
        weight, scheme = self._drawn(key).to(device or "cpu"), self.scheme(key)
        if scheme is None or key not in self._of_experts:
            return StoredMatrix.plain(weight)
        matrix = _rounded_to(scheme, weight.float())
        if scheme.inputs and scheme.inputs.is_static:
            return replace(matrix, input_peak=torch.tensor(INPUT_PEAKS["down" if "down_proj" in key else "first"]))
        return matrix

    def _drawn(self, key: str) -> Tensor:
        shape, generator = self._shapes[key], torch.Generator(self._device).manual_seed(zlib.crc32(key.encode()))
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device=self._device)
        if "bias" in key:
            return (BIAS_STD * values).to(self._dtype)
        if len(shape) < 2:  # a norm's weight, or a scale
            return (1 + BIAS_STD * values).to(self._dtype)
        if key in self._of_experts and "down_proj" in key:
            values[:: -(-len(values) // OUTLIERS)] *= OUTLIER_FACTOR
        return (values / shape[-1] ** 0.5).to(self._dtype)


def _rounded_to(scheme: Scheme, weight: Tensor) -> StoredMatrix:
    """To the nearest value, with each block's scale from its largest weight."""
    blocks = replace(WEIGHT_FORMATS[scheme.name], block_rows=scheme.block_rows, block_columns=scheme.group)
    numbers = ACTIVATION_FORMATS[scheme.name.removesuffix("-block")]
    scale, global_scale = (blocks.block_peaks(weight) / numbers.largest).clamp(min=MIN_SCALE), None
    if scheme.name == "nvfp4":
        global_scale = FP8_MAX / scale.max()
        scale, weight = nearest_fp8(scale * global_scale).clamp(min=LEAST_FP8), weight * global_scale
    if scheme.name == "mxfp4":
        scale = scale.log2().ceil().exp2()
    values, zero_point = weight / blocks.spread(scale, weight.shape), None
    if not scheme.symmetric:
        places = torch.arange(scale.numel(), device=scale.device).view_as(scale)
        zero_point = (places % (2 * MAX_ZERO_POINT + 1) - MAX_ZERO_POINT).float()
        values += blocks.spread(zero_point, weight.shape)
    codes = numbers.nearest(values.clamp(-numbers.largest, numbers.largest))
    return replace(
        StoredMatrix.plain(codes), scheme=scheme, scale=scale, global_scale=global_scale, zero_point=zero_point
    )
