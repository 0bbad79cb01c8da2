"""Dynamic quantization of the rows that go into an expert's matrices, simulated in fp32."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class ActivationFormat:
    name: str
    largest: float
    nearest: Callable[[Tensor], Tensor]
    noise: float  # about the most by which two honest kernels differ on a typical row
    group: int | None = None  # None: one scale for each token
    scale_is_power_of_two: bool = False

    def round_trip(self, rows: Tensor, headroom: Tensor | float = 1.0) -> Tensor:
        """[n, width]. A scale that is `headroom` times too large rounds as well, but differently."""
        width = rows.shape[1]
        groups = F.pad(rows, (0, -width % (self.group or width))).unflatten(1, (-1, self.group or width))
        peaks = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-30)
        scale = torch.exp2(peaks.log2().floor() - 2) if self.scale_is_power_of_two else peaks / self.largest
        scale = scale * headroom
        values = self.nearest((groups / scale).clamp(-self.largest, self.largest))
        return (values * scale).flatten(1)[:, :width]


def _nearest_fp8(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).float()


def _nearest_fp4(values: Tensor) -> Tensor:
    step = torch.exp2(values.abs().clamp(min=1).log2().floor() - 1)
    return (values / step).round() * step


ACTIVATION_FORMATS = {
    form.name: form
    for form in (
        ActivationFormat("int8", 127, torch.round, noise=0.04),
        ActivationFormat("fp8", 448, _nearest_fp8, noise=0.1),
        ActivationFormat("int4", 7, torch.round, noise=0.45),
        ActivationFormat("nvfp4", 6, _nearest_fp4, noise=0.35, group=16),
        ActivationFormat("mxfp4", 6, _nearest_fp4, noise=0.4, group=32, scale_is_power_of_two=True),
    )
}
