"""Which devices a model goes to."""

from collections.abc import Sequence
from typing import Any

import torch

from moecheck.engines.transformers.memory import free_bytes, require_memory
from moecheck.errors import NoVerdict, UsageError

# With the weights spread over several GPUs, the rest of each is left for the cache and the audit.
SHARE_FOR_WEIGHTS = 0.85


def accelerators() -> list[torch.device]:
    """Return the devices of torch's accelerator, be that CUDA, XPU or a plugin's."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    # Unlike `is_available`, counting does not start CUDA, which a process that forks later must not have done.
    return [torch.device(accelerator.type, number) for number in range(torch.accelerator.device_count())]


def choose_devices(name: str | None) -> list[torch.device]:
    if name not in (None, "auto"):
        return [_named_device(str(name))]
    # Apple's GPU lacks fp8 and float64, so it is used only when it is named.
    gpus = [device for device in accelerators() if device.type != "mps"]
    return (gpus if name else gpus[:1]) or [torch.device("cpu")]


def _named_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.get_device_module(device)
    except RuntimeError as error:
        raise UsageError(
            f"Unknown device '{name}'. Use cpu, auto, or torch's accelerator, as in cuda, cuda:1 or xpu. "
            "npu and hpu need their vendor's plugin for torch."
        ) from error
    if device.type != "cpu" and torch.device(device.type, device.index or 0) not in accelerators():
        choices = " or ".join(["cpu", *map(str, accelerators())])
        raise NoVerdict(f"torch {torch.__version__} sees no device '{name}' here. Use --device {choices}.")
    return device


def oracles_device(kernels_device: torch.device) -> torch.device:
    """The audit fits some terms in float64, which Apple's GPU lacks."""
    return torch.device("cpu") if kernels_device.type == "mps" else kernels_device


def device_name(device: torch.device) -> str:
    """Return the product's name, or the device's type where torch has none."""
    module = torch.get_device_module(device)
    if hasattr(module, "get_device_name"):
        return module.get_device_name(device)
    return device.type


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
