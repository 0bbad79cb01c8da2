"""Simulated quantization: expert weights are quantized and dequantized again with compressed-tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.engines.local.layers import MoeLayer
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
        return rounded[: weight.shape[0], : weight.shape[1]]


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


def looks_quantized(layer: MoeLayer, form: Format) -> bool:
    """Evidence from the weights themselves: no sampled block has more different values than the format has."""
    for projection in layer.projections().values():
        width = form.block(projection.shape[2])[1]
        ordered = projection[:, :2, :width].abs().float().nan_to_num().sort(dim=-1).values
        if ((ordered.diff(dim=-1) != 0).sum(dim=-1) >= form.magnitudes).any():
            return False
    return True
