"""How much memory a device has left, and how it says that there is none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from moecheck.errors import NoVerdict

GIB = 2**30
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
CGROUP_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")


def free_bytes(device: torch.device) -> int:
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):  # a CPU has none, nor has Apple's GPU, which shares its memory
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """In a container or a Slurm job, the machine's free memory is not this process's to take."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = CGROUPS, CGROUP_V2
        elif "memory" in controllers.split(","):
            root, files = CGROUPS / "memory", CGROUP_V1
        else:
            continue
        own = Path(path.lstrip("/"))
        # Each ancestor's limit holds too, and a container may see its own group as the root.
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                yield _room_in(root / group, *files)


def _room_in(group: Path, limit: str, usage: str, page_cache: tuple[str, str]) -> int:
    room = int((group / limit).read_text()) - int((group / usage).read_text())
    with suppress(OSError):
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        room += sum(int(counts.get(name, 0)) for name in page_cache)  # which is given up on demand
    return max(room, 0)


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
