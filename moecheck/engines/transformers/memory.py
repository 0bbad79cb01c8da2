"""How much memory a device has left, and how it says that there is none."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from moecheck.errors import NoVerdict

GIB = 2**30


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


def require_memory(needed: int, *devices: torch.device) -> None:
    """On a CPU, running out means being killed without a word, so ask first."""
    if needed > (free := sum(map(free_bytes, devices))):
        place = ", ".join(map(str, devices))
        raise NoVerdict(
            f"The weights need {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free on {place}. "
            "Use a smaller --dtype, or `moecheck audit --layers`, which loads one layer at a time."
        )


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def reporting_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise NoVerdict("Out of memory. Use a smaller --dtype, or shorter prompts and token budgets.") from error
