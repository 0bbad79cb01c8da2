"""How many ranks a target asks for, and whether its model can be split among them."""

import os
from typing import Any

import torch

from moecheck.config.target import Target
from moecheck.engines.transformers.deployment import Deployment
from moecheck.errors import NoVerdict, UsageError


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def rank_count(target: Target) -> int:
    size = max(target.tp, target.ep)
    if min(target.tp, target.ep) not in (1, size):
        raise UsageError(
            f"transformers cannot run --tp {target.tp} with --ep {target.ep}. Make them equal, or drop one."
        )
    if under_torchrun() and (started := int(os.environ["WORLD_SIZE"])) != size:
        raise UsageError(f"torchrun started {started} ranks, and the target has {size}. Pass --tp or --ep {started}.")
    return size


def distributed_config(target: Target) -> Any:
    """transformers splits experts only whole, and only among ranks that share a batch: its `tp_size`."""
    from transformers.distributed import DistributedConfig

    size = rank_count(target)
    return DistributedConfig(tp_size=size, ep_size=size, tp_plan=None if target.tp > 1 else {})


def require_splittable(deployment: Deployment) -> None:
    target, source, size = deployment.target, deployment.source, rank_count(deployment.target)
    model, config = f"{source.name} ({source.config.model_type})", source.config.get_text_config()
    _require_devices(target, source.device, size)
    if "ep_dispatch_experts" not in (source.skeleton._ep_plan or {}).values():
        raise UsageError(f"This release of transformers has no plan to split the experts of {model}. Use one rank.")
    if (experts := deployment.skeleton[0].expert_count) % size:
        raise UsageError(f"{size} ranks cannot share the {experts} experts of {model} evenly. Choose a divisor.")
    plan = source.skeleton._tp_plan if target.tp > 1 else {}
    if target.tp > 1 and not plan:
        raise UsageError(f"transformers has no tensor-parallel plan for {model}. Use --ep.")
    for projection, field in (("q_", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
        is_split = any(f".{projection}" in name and style == "colwise" for name, style in plan.items())
        if is_split and getattr(config, field, size) % size:
            raise UsageError(f"--tp {size} does not divide the {getattr(config, field)} {field} of {model}. Use --ep.")


def _require_devices(target: Target, device: torch.device, size: int) -> None:
    if target.device not in (None, device.type):
        raise UsageError(f"Ranks take one device each, so use --device {device.type}, not '{target.device}'.")
    needed = int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun() else size
    if device.type != "cpu" and (count := torch.accelerator.device_count()) < needed:
        raise NoVerdict(f"{needed} ranks need a GPU each, and torch sees {count}. Use --device cpu.")
