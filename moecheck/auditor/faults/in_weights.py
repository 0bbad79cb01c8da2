"""Faults of a loader or quantizer. Each changes one expert's weights in place."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.formats.weights import WeightFormat


@dataclass(frozen=True)
class Victim:
    projections: dict[str, Tensor]  # the layer's gate, up and down, [E, out, in]
    expert: int
    weight_format: WeightFormat | None
    original: Callable[[], dict[str, Tensor]]  # the checkpoint's projections

    def matrix(self, name: str) -> Tensor:
        return self.projections[name][self.expert]

    def scales(self, name: str) -> Tensor:
        """Up to a constant, a block's scale is its largest weight."""
        assert self.weight_format is not None
        return self.weight_format.block_peaks(self.matrix(name).float())

    def rescale(self, name: str, scales: Tensor) -> None:
        assert self.weight_format is not None
        matrix = self.matrix(name)
        matrix.mul_(self.weight_format.spread((scales / self.scales(name)).nan_to_num(posinf=1.0), matrix.shape))


def leave_unquantized(victim: Victim) -> None:
    for name, projection in victim.original().items():
        victim.matrix(name).copy_(projection[victim.expert])


def share_scale(victim: Victim) -> None:
    victim.rescale("up", victim.scales("gate"))


def shift_scales(victim: Victim) -> None:
    victim.rescale("down", victim.scales("down").roll(1))


def drop_global_scale(victim: Victim) -> None:
    """NVFP4's global scale maps a matrix's largest weight to the largest FP8 scale times the largest FP4 value."""
    matrix = victim.matrix("down")
    matrix.mul_(448 * 6 / matrix.abs().max())


def zero_scale(victim: Victim) -> None:
    victim.matrix("down").zero_()


def infinite_scale(victim: Victim) -> None:
    victim.matrix("down").mul_(torch.inf)


def swap_with_next(victim: Victim) -> None:
    pair = [victim.expert, (victim.expert + 1) % len(victim.projections["down"])]
    for projection in victim.projections.values():
        projection[pair] = projection[pair[::-1]]
