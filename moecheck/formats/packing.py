"""Quantized weights as a low-precision kernel takes them."""

from collections import UserDict
from dataclasses import dataclass

import torch
from torch import Tensor

FIELDS = ("weight", "scale", "global_scale", "zero_point")


@dataclass(frozen=True)
class Packed:
    """One or more matrices [..., out, in]. A weight is (value - zero point) * scale / global scale.

    A scale that several rows share is repeated for each, so that matrices can be joined along their rows.
    """

    weight: Tensor  # int8 or fp8; uint8 with two FP4 values; int32 with eight int4 values
    scale: Tensor  # [..., out, groups], fp32
    global_scale: Tensor  # [..., out, 1], fp32: ones, except in NVFP4
    zero_point: Tensor  # as `scale`, int8: zeros, except in an asymmetric checkpoint


class PackedWeights(UserDict[str, Packed]):
    """A layer's `experts.packed`, by the names of its dense weights. Whether a kernel read it is evidence."""

    was_read = False

    def __getitem__(self, name: str) -> Packed:
        self.was_read = True
        return super().__getitem__(name)

    def part(self, experts: slice, device: torch.device) -> "PackedWeights":
        def cut(packed: Packed) -> Packed:
            return Packed(*(getattr(packed, field)[experts].to(device, copy=True) for field in FIELDS))

        return PackedWeights({name: cut(packed) for name, packed in self.data.items()})
