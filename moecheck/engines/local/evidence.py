"""What ran, as the manifest and the verdict report it."""

from collections.abc import Sequence
from typing import Any

import torch

from moecheck.engines.local.delegation import GROUPED_MM_LOOP
from moecheck.engines.local.dispatch import Dispatcher
from moecheck.engines.local.layers import MoeLayer
from moecheck.engines.local.source import ModelSource


def describe_model(source: ModelSource, layers: Sequence[MoeLayer]) -> dict[str, Any]:
    device = source.device
    return {
        "revision": source.revision,
        "architecture": source.config.model_type,
        "moe_layers": [layer.number for layer in layers],
        "experts": layers[0].expert_count,
        "hidden_size": layers[0].hidden_size,
        "dtype": str(source.dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
    }


def describe_calls(dispatcher: Dispatcher, due: Sequence[int]) -> dict[str, Any]:
    """`due` are the layers that should have been called."""
    log = dispatcher.log
    return {
        "calls": log.reached.total(),
        "layers_reached": len(log.reached),
        "layers_bypassed": [number for number in due if not 0 < log.reached[number] == log.made[number]],
        "delegates_to": sorted(log.builtins - {dispatcher.name, GROUPED_MM_LOOP}),
        "fell_back_to": GROUPED_MM_LOOP if GROUPED_MM_LOOP in log.builtins else None,
    }
