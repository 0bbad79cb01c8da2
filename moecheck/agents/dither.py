"""Dithering: a change as small as rounding, after which every layer rounds anew.

It is made in the norms' weights. They are small, are never quantized, and are read by captured graphs too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


def norm_weights(model: torch.nn.Module) -> list[Tensor]:
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    return [weight for norm in norms for weight in norm.parameters(recurse=False)]


@contextmanager
def dithered(weights: Sequence[Tensor], dtype: torch.dtype, seed: int) -> Iterator[None]:
    """Move half of the values up or down by the last bit of `dtype`. Ranks with one seed move their copies alike."""
    generator = torch.Generator().manual_seed(seed)
    steps = torch.tensor([-1, 0, 0, 1], dtype=torch.float64, device="cpu") * torch.finfo(dtype).eps / 2
    originals = [weight.detach().to("cpu", copy=True) for weight in weights]
    moved = []
    for original in originals:
        picks = torch.randint(len(steps), original.shape, generator=generator, device="cpu")
        moved.append(original.double() * (1 + steps[picks]))
    try:
        _assign(weights, moved)
        yield
    finally:
        _assign(weights, originals)


@torch.inference_mode()
def _assign(weights: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value.to(weight.dtype))
