"""How a server and the oracle share a GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from moecheck.agent_client.description import Gpu
from moecheck.agent_client.transport import CPU
from moecheck.auditor.model import StoredLayer
from moecheck.auditor.stored import CheckpointLayer
from moecheck.auditor.systematic import MAX_ROWS
from moecheck.errors import NoVerdict

MIN_FREE_BYTES, CONTEXT_BYTES = 3 * 2**30, 2**29
COPIES_OF_ROWS = 12  # in fp32, while a call is judged
COPIES_OF_TRACED_ROWS = 18  # in fp32, while a link is simulated
MAX_SHARE_FOR_A_FEW_LAYERS = 0.6
WORKING_BYTES = 16 * 2**30  # a server's, for activations, graphs and a KV cache of its whole context


def share_for_server(weight_bytes: int) -> float | None:
    """Of each GPU, for a server that only the audit uses. None: its default, which is nearly all, for a KV cache."""
    sizes = [properties.total_memory for properties in _own_devices().values()]
    if not sizes or 2 * weight_bytes > MAX_SHARE_FOR_A_FEW_LAYERS * min(sizes):
        return None
    needed = weight_bytes + max(weight_bytes, WORKING_BYTES)
    return min(round(needed / min(sizes), 2), MAX_SHARE_FOR_A_FEW_LAYERS)


def bytes_for_trace(rows: int, hidden_size: int) -> int:
    return 4 * COPIES_OF_TRACED_ROWS * rows * hidden_size


def oracles_place(gpus: Sequence[Gpu], reserved: int = 0) -> tuple[torch.device, int | None]:
    """The server's GPU with the most room, and its free bytes beside the reserved ones; or else the CPU."""
    roomy = [gpu for gpu in gpus if gpu.free_bytes - reserved >= MIN_FREE_BYTES]
    roomy.sort(key=lambda gpu: -gpu.free_bytes)
    own = _own_devices() if roomy else {}
    by_uuid = {str(getattr(properties, "uuid", None)): device for device, properties in own.items()}
    for gpu in roomy:
        if gpu.uuid in by_uuid:
            return by_uuid[gpu.uuid], gpu.free_bytes - reserved
    return CPU, None


def _own_devices() -> dict[torch.device, Any]:
    """Each with its properties, where its vendor's module gives them."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    properties = getattr(torch.get_device_module(accelerator or CPU), "get_device_properties", None)
    if not (accelerator and properties):
        return {}
    return {
        torch.device(accelerator.type, index): properties(index) for index in range(torch.accelerator.device_count())
    }


def bytes_for_experts(layer: CheckpointLayer, free_bytes: int | None) -> int:
    """Rows come first: an expert that is not held is only read again."""
    if free_bytes is None:
        return StoredLayer.bytes_held
    width, hidden_size = layer.example.shape
    room = max(0, free_bytes - CONTEXT_BYTES - 4 * COPIES_OF_ROWS * MAX_ROWS * hidden_size)
    all_experts = 4 * layer.experts.count * len(layer.experts.projections) * width * hidden_size
    # While the oracle reads the next experts, it still holds the last.
    return room if all_experts <= room else room // 2


@contextmanager
def reporting_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise NoVerdict(
            "The oracle ran out of GPU memory beside the server. Lower the server's share under target.server.args: "
            "--gpu-memory-utilization for vLLM, --mem-fraction-static for SGLang."
        ) from error
