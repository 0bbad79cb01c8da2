"""What a server is made of: its libraries, plugins, device and kernels."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import Distribution, PackageNotFoundError, distributions, version
from pathlib import Path
from typing import Any

import torch

LIBRARIES = ("triton", "transformers", "compressed-tensors", "flashinfer-python", "deep-gemm", "sglang-kernel")
DRIVER_MODULES = ("nvidia", "amdgpu", "habanalabs", "metax")
NO_KERNELS = ("Memcpy", "Memset", "aten::", "cuda", "hip", "Activity Buffer")
MAX_NAME_LENGTH = 400


def describe(engine: str, device: torch.device) -> dict[str, Any]:
    libraries = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in filter(None, (engine, *LIBRARIES)):
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    return {
        "libraries": libraries,
        "plugins": {plugin.name: plugin.version for plugin in _plugins(engine)},
        "device": _device_name(device),
        "driver": _driver() if device.type != "cpu" else None,
        "variables": sorted(name for name in os.environ if engine and engine.upper() in name),
    }


def accelerator(device: torch.device) -> dict[str, Any] | None:
    """By its uuid, moecheck finds the same device among its own."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)
    with suppress(AttributeError):  # not every vendor's module has these
        return {"uuid": str(module.get_device_properties(device).uuid), "free_bytes": module.mem_get_info(device)[0]}
    return {"uuid": "", "free_bytes": 0}


def distribution_of(code: Any, engine: str) -> str:
    """Of a class or a function: the engine, one of its plugins, or else the package that has it."""
    package = _package(code.__module__)
    if package == engine:
        return engine
    for plugin in _plugins(engine):
        if any(_package(entry.module) == package for entry in plugin.entry_points):
            return plugin.name
    return package


@contextmanager
def profiled(device: torch.device, names: list[str]) -> Iterator[None]:
    """Adds the kernels that ran on the device. On a CPU, those are the operators that torch itself does not have."""
    synchronize(device)
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
        yield
        synchronize(device)
    for event in profile.events() or ():
        is_on_cpu = event.device_type == torch.autograd.DeviceType.CPU
        if is_on_cpu == (device.type == "cpu") and not event.name.startswith(NO_KERNELS):
            names.append(event.name[:MAX_NAME_LENGTH])


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@cache
def _plugins(engine: str) -> list[Distribution]:
    """As the engine does, this takes the first of each name on the path."""
    by_name = {each.name: each for each in reversed(list(distributions()))}
    others = [each for name, each in sorted(by_name.items(), key=str) if name not in (engine, __package__)]
    return [each for each in others if any(_package(entry.group) == engine for entry in each.entry_points)]


def _package(dotted: str) -> str:
    return dotted.partition(".")[0]


def _device_name(device: torch.device) -> str:
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return name(device) if name else f"{device.type} ({platform.machine()})"


def _driver() -> str | None:
    for module in DRIVER_MODULES:
        if (path := Path("/sys/module", module, "version")).exists():
            return f"{module} {path.read_text(encoding='utf-8').strip()}"
    with suppress(Exception):  # a container may hide /sys/module, and both engines bring this library
        import pynvml

        pynvml.nvmlInit()
        return f"nvidia {pynvml.nvmlSystemGetDriverVersion()}"
    return None
