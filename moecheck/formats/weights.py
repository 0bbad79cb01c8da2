"""The formats of quantized weights: which weights share a scale, and what each format can lose."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class WeightFormat:
    name: str
    block_rows: int
    block_columns: int | None  # None: a whole row
    magnitudes: int  # how many different |values| can share one scale
    # What a float format can lose, relative to one row's norm and to a whole matrix's. An integer format's loss
    # depends on the outliers, and follows from its step.
    row_loss: float | None = None
    matrix_loss: float | None = None
    has_wide_scale: bool = False  # one scale may span a whole matrix

    def block(self, columns: int) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return self.block_rows, self.block_columns or columns

    def block_peaks(self, weight: Tensor) -> Tensor:
        rows, columns = self.block(weight.shape[1])
        padded = F.pad(weight.abs(), (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax(dim=(1, 3))

    def spread(self, per_block: Tensor, shape: torch.Size) -> Tensor:
        """One value for each block -> one for each weight."""
        rows, columns = self.block(shape[1])
        return per_block.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


WEIGHT_FORMATS = {
    weight_format.name: weight_format
    for weight_format in (
        WeightFormat("int8", 1, None, magnitudes=129),
        WeightFormat("int4", 1, 128, magnitudes=9),
        WeightFormat("fp8", 1, None, magnitudes=127, row_loss=0.07, matrix_loss=0.04, has_wide_scale=True),
        WeightFormat("fp8-block", 128, 128, magnitudes=127, row_loss=0.07, matrix_loss=0.04, has_wide_scale=True),
        WeightFormat("mxfp8", 1, 32, magnitudes=127, row_loss=0.07, matrix_loss=0.04),
        WeightFormat("nvfp4", 1, 16, magnitudes=8, row_loss=0.25, matrix_loss=0.13, has_wide_scale=True),
        WeightFormat("mxfp4", 1, 32, magnitudes=8, row_loss=0.33, matrix_loss=0.17),
    )
}
