"""Quantization at load: expert weights are quantized and dequantized again with compressed-tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.engines.transformers.layers import MoeLayer, join_gate_up
from moecheck.engines.transformers.packing import FIELDS, Packed, PackedWeights, encode
from moecheck.errors import unknown_name


@dataclass(frozen=True)
class Format:
    name: str
    preset: str  # compressed-tensors' scheme, of which only the weights are used
    magnitudes: int  # how many different |values| can share one scale
    # What a float format can lose, relative to one row's norm and to a whole matrix's. An integer format's loss
    # depends on the outliers, and follows from its step.
    row_loss: float | None = None
    matrix_loss: float | None = None

    @cached_property
    def arguments(self) -> Any:
        from compressed_tensors.quantization import preset_name_to_scheme

        return preset_name_to_scheme(self.preset, ["Linear"]).weights

    def block(self, columns: int) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        rows, columns = self.arguments.block_structure or (1, self.arguments.group_size or columns)
        return rows, columns

    def block_peaks(self, weight: Tensor) -> Tensor:
        rows, columns = self.block(weight.shape[1])
        padded = F.pad(weight.abs(), (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax(dim=(1, 3))

    def spread(self, per_block: Tensor, shape: torch.Size) -> Tensor:
        """One value for each block -> one for each weight."""
        rows, columns = self.block(shape[1])
        return per_block.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]

    def round_trip(self, weight: Tensor) -> Tensor:
        return self._rounded(weight)[0]

    def pack(self, weight: Tensor) -> tuple[Tensor, Packed]:
        """The matrix after a round trip, and the same in its packed form."""
        rounded, scale, global_scale = self._rounded(weight)
        global_scale = scale.new_ones(1) if global_scale is None else global_scale
        values = rounded / self.spread(scale / global_scale, weight.shape)
        bits = encode(values, self.arguments.type == "float", self.arguments.num_bits)
        by_row = scale.repeat_interleave(self.block(weight.shape[1])[0], 0)[: len(weight)]
        return rounded, Packed(bits, by_row.float(), global_scale.expand(len(weight), 1))

    def _rounded(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        from compressed_tensors.quantization import fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        rows, columns = self.block(weight.shape[1])
        # Zeros change no scale, and let the last block be a partial one.
        padded = F.pad(weight.float(), (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        peaks = self.block_peaks(padded)
        has_global_scale = self.arguments.strategy == "tensor_group"
        global_scale = generate_gparam(-peaks.max(), peaks.max()).to(peaks.device) if has_global_scale else None
        scale, _ = calculate_qparams(-peaks, peaks, self.arguments, global_scale)
        # The FP4 rounding asks for torch.compile, which on a CPU needs a C++ compiler.
        with torch.compiler.set_stance("force_eager"):
            rounded = fake_quantize(padded, scale, None, self.arguments, global_scale)
        return rounded[: weight.shape[0], : weight.shape[1]], scale, global_scale


FORMATS = {
    form.name: form
    for form in (
        Format("int8", "W8A8", magnitudes=129),
        Format("int4", "W4A16", magnitudes=9),
        Format("fp8", "FP8_DYNAMIC", magnitudes=127, row_loss=0.07, matrix_loss=0.04),
        Format("fp8-block", "FP8_BLOCK", magnitudes=127, row_loss=0.07, matrix_loss=0.04),
        Format("nvfp4", "NVFP4A16", magnitudes=8, row_loss=0.25, matrix_loss=0.13),
        Format("mxfp4", "MXFP4A16", magnitudes=8, row_loss=0.33, matrix_loss=0.17),
    )
}


def find_format(name: str) -> Format | None:
    if name != "none" and name not in FORMATS:
        raise unknown_name("quantization", name, ["none", *FORMATS])
    return FORMATS.get(name)


def quantize(layer: MoeLayer, form: Format) -> None:
    """Each expert's gate, up and down matrix has scales of its own, as in a compressed-tensors checkpoint."""
    for projection in layer.projections().values():
        for matrix in projection:
            matrix.copy_(form.round_trip(matrix))


def quantize_and_pack(layer: MoeLayer, form: Format) -> PackedWeights:
    """As `quantize`, and the packed form is kept."""
    parts = {part: _pack_each(projection, form) for part, projection in layer.projections().items()}
    first = parts["up"]
    if layer.experts.has_gate:
        first = [join_gate_up(*pair, layer.is_concatenated) for pair in zip(parts["gate"], parts["up"], strict=True)]
    return PackedWeights(zip(layer.matrix_names, (Packed(*first), Packed(*parts["down"])), strict=True))


def _pack_each(projection: Tensor, form: Format) -> list[Tensor]:
    matrices = []
    for matrix in projection:
        rounded, packed = form.pack(matrix)
        matrix.copy_(rounded)
        matrices.append(packed)
    return [torch.stack([getattr(packed, field) for packed in matrices]) for field in FIELDS]


def looks_quantized(layer: MoeLayer, form: Format) -> bool:
    """Evidence from the weights themselves: no sampled block has more different values than the format has."""
    for projection in layer.projections().values():
        width = form.block(projection.shape[2])[1]
        ordered = projection[:, :2, :width].abs().float().nan_to_num().sort(dim=-1).values
        if ((ordered.diff(dim=-1) != 0).sum(dim=-1) >= form.magnitudes).any():
            return False
    return True
