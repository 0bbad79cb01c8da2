"""Changes to a kernel that alter only its rounding. No check may raise an alarm on them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.engines.transformers.layers import Kernel

CHUNK, TILE = 100, 8


def reversed_slots(sound: Kernel) -> Kernel:
    return lambda experts, hidden, index, weights: sound(experts, hidden, index.flip(1), weights.flip(1))


def chunked(sound: Kernel) -> Kernel:
    def kernel(experts: Any, *call: Tensor) -> Tensor:
        chunks = zip(*(part.split(CHUNK) for part in call), strict=True)
        return torch.cat([sound(experts, *chunk) for chunk in chunks])

    return kernel


def padded(sound: Kernel) -> Kernel:
    def kernel(experts: Any, *call: Tensor) -> Tensor:
        count = len(call[0])
        return sound(experts, *(F.pad(part, (0, 0, 0, -count % TILE)) for part in call))[:count]

    return kernel


KERNEL_CHANGES: dict[str, Callable[[Kernel], Kernel]] = {
    "other summation order": reversed_slots,
    "chunked calls": chunked,
    "padded calls": padded,
}
