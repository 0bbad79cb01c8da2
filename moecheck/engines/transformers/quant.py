"""Quantization at load: expert weights are quantized and dequantized again with compressed-tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.engines.transformers.layers import MoeLayer, join_gate_up
from moecheck.errors import unknown_name
from moecheck.formats.packing import FIELDS, Packed, PackedWeights
from moecheck.formats.weights import WEIGHT_FORMATS, WeightFormat


@dataclass(frozen=True)
class Quantizer:
    name: str
    preset: str  # compressed-tensors' scheme, of which only the weights are used

    @property
    def weight_format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.name]

    @cached_property
    def arguments(self) -> Any:
        from compressed_tensors.quantization import preset_name_to_scheme

        return preset_name_to_scheme(self.preset, ["Linear"]).weights

    def round_trip(self, weight: Tensor) -> Tensor:
        return self._rounded(weight)[0]

    def dequantized(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The matrix after a round trip, and its global scale if the format has one."""
        rounded, _, global_scale = self._rounded(weight)
        return rounded, global_scale

    def pack(self, weight: Tensor) -> tuple[Tensor, Packed]:
        """The matrix after a round trip, and the same in its packed form."""
        rounded, scale, global_scale = self._rounded(weight)
        global_scale = scale.new_ones(1) if global_scale is None else global_scale
        values = rounded / self.weight_format.spread(scale / global_scale, weight.shape)
        bits = encode(values, self.arguments.type == "float", self.arguments.num_bits)
        by_row = scale.repeat_interleave(self.weight_format.block(weight.shape[1])[0], 0)[: len(weight)]
        zero_point = torch.zeros_like(by_row, dtype=torch.int8)
        return rounded, Packed(bits, by_row.float(), global_scale.expand(len(weight), 1), zero_point)

    def _rounded(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        from compressed_tensors.quantization import fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        rows, columns = self.weight_format.block(weight.shape[1])
        # Zeros change no scale, and let the last block be a partial one.
        padded = F.pad(weight.float(), (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        peaks = self.weight_format.block_peaks(padded)
        has_global_scale = self.arguments.strategy == "tensor_group"
        global_scale = generate_gparam(-peaks.max(), peaks.max()).to(peaks.device) if has_global_scale else None
        scale, _ = calculate_qparams(-peaks, peaks, self.arguments, global_scale)
        # The FP4 rounding asks for torch.compile, which on a CPU needs a C++ compiler.
        with torch.compiler.set_stance("force_eager"):
            rounded = fake_quantize(padded, scale, None, self.arguments, global_scale=global_scale)
        return rounded[: weight.shape[0], : weight.shape[1]], scale, global_scale


PRESETS = {
    "int8": "W8A8",
    "int4": "W4A16",
    "fp8": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "mxfp8": "MXFP8A16",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
QUANTIZERS = {name: Quantizer(name, preset) for name, preset in PRESETS.items()}


def find_quantizer(name: str) -> Quantizer | None:
    if name != "none" and name not in QUANTIZERS:
        raise unknown_name("quantization", name, ["none", *QUANTIZERS])
    return QUANTIZERS.get(name)


def encode(values: Tensor, is_float: bool, bits: int) -> Tensor:
    """From values [out, in] that the format holds, up to fp32's rounding, to their bits in compressed-tensors."""
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    if is_float:
        return values.to(torch.float8_e4m3fn) if bits == 8 else pack_fp4_to_uint8((values * 2).round() / 2)
    integers = values.round().to(torch.int8)
    return integers if bits == 8 else pack_to_int32(integers, bits)


def quantize(layer: MoeLayer, quantizer: Quantizer) -> None:
    """Each expert's gate, up and down matrix has scales of its own, as in a compressed-tensors checkpoint."""
    for projection in layer.projections().values():
        for matrix in projection:
            matrix.copy_(quantizer.round_trip(matrix))


def quantize_and_pack(layer: MoeLayer, quantizer: Quantizer) -> PackedWeights:
    """As `quantize`, and the packed form is kept."""
    parts = {part: _pack_each(projection, quantizer) for part, projection in layer.projections().items()}
    first = parts["up"]
    if layer.experts.has_gate:
        first = [join_gate_up(*pair, layer.is_concatenated) for pair in zip(parts["gate"], parts["up"], strict=True)]
    return PackedWeights(zip(layer.matrix_names, (Packed(*first), Packed(*parts["down"])), strict=True))


def _pack_each(projection: Tensor, quantizer: Quantizer) -> list[Tensor]:
    matrices = []
    for matrix in projection:
        rounded, packed = quantizer.pack(matrix)
        matrix.copy_(rounded)
        matrices.append(packed)
    return [torch.stack([getattr(packed, field) for packed in matrices]) for field in FIELDS]


def looks_quantized(layer: MoeLayer, weight_format: WeightFormat) -> bool:
    """Evidence from the weights themselves: no sampled block has more different values than the format has."""
    for projection in layer.projections().values():
        width = weight_format.block(projection.shape[2])[1]
        ordered = projection[:, :2, :width].abs().float().nan_to_num().sort(dim=-1).values
        if ((ordered.diff(dim=-1) != 0).sum(dim=-1) >= weight_format.magnitudes).any():
            return False
    return True
