"""Which devices a model goes to."""

from collections.abc import Sequence
from typing import Any

import torch

from moecheck.engines.transformers.memory import free_bytes, require_memory
from moecheck.errors import NoVerdict, UsageError

# With the weights spread over several GPUs, the rest of each is left for the cache and the audit.
SHARE_FOR_WEIGHTS = 0.85


def choose_devices(name: str | None) -> list[torch.device]:
    # Unlike `is_available`, counting does not start CUDA, which a process that forks later must not have done.
    gpus = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    if name in (None, "auto"):
        return (gpus if name else gpus[:1]) or [torch.device("cpu")]
    try:
        device = torch.device(str(name))
    except RuntimeError as error:
        raise UsageError(f"Unknown device '{name}'. Use cpu, cuda, cuda:N or auto.") from error
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"Device '{name}' is unsupported. Use cpu, cuda, cuda:N or auto.")
    if device.type == "cuda" and (device.index or 0) >= len(gpus):
        raise NoVerdict(f"torch {torch.__version__} sees no device '{name}' here. Use --device cpu.")
    return [device]


def weight_bytes(skeleton: Any, dtype: torch.dtype) -> int:
    return sum(parameter.numel() for parameter in skeleton.parameters()) * dtype.itemsize


def place_weights(skeleton: Any, dtype: torch.dtype, devices: Sequence[torch.device]) -> dict[str, Any]:
    """Arguments for `from_pretrained`. Only GPUs are offered, so that no layer is quietly run from a CPU's memory."""
    if len(devices) == 1:
        require_memory(weight_bytes(skeleton, dtype), devices[0])
        return {"device_map": devices[0]}
    require_memory(int(weight_bytes(skeleton, dtype) / SHARE_FOR_WEIGHTS), *devices)
    room = {device.index: int(free_bytes(device) * SHARE_FOR_WEIGHTS) for device in devices}
    return {"device_map": "auto", "max_memory": room}
