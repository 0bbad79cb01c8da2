"""The ranks' own messages, on a process group apart from the model's."""

import io
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moecheck.errors import KernelError, NoVerdict

RENDEZVOUS = "MOECHECK_RENDEZVOUS"  # a file's URL. Without it, torchrun's variables say where to meet
# Ranks wait on this group while nothing is asked of them.
IDLE = timedelta(days=30)

_control: Any = None


class SharedKernelError(KernelError):
    """Raised on every rank at the same place, so they are still in step."""


class LostRank(NoVerdict):
    """The echo, on the ranks that are left, of one that is gone."""


def join(device: torch.device) -> None:
    global _control
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if int(os.environ["LOCAL_WORLD_SIZE"]) == size:  # else gloo and NCCL listen on the machine's public address
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, os.environ.get(RENDEZVOUS, "env://"), world_size=size, rank=rank)
    _control = dist.new_group(backend="gloo", timeout=IDLE)


def is_leader() -> bool:
    return dist.get_rank() == 0


def announce(message: Any = None) -> Any:
    """The leader's message, on every rank."""
    box = [message]
    dist.broadcast_object_list(box, src=0, group=_control)
    return box[0]


def collect(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_control)
    return values


def pickled(value: Any) -> bytes:
    """For tensors between moecheck's own processes. A pipe would pass them through shared memory, or the GPU's."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def unpickle(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)


def raise_together(error: Exception | None) -> None:
    """If one rank's kernel raised and that rank alone left the model, the others would wait for it."""
    failures = torch.tensor([int(error is not None)])
    dist.all_reduce(failures, group=_control)
    for rank, found in enumerate(collect(error) if failures else []):
        if isinstance(found, KernelError):
            raise SharedKernelError(f"{found} on rank {rank}", found.layer, found.tokens)
        if found:
            raise found
