"""The common architectures' experts in plain torch, for an audit of single layers that need not wait for transformers.

A kernel sees the attributes that the model's own class has. That class is imported only if the kernel asks for more.
"""

import inspect
import json
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moecheck.engines.transformers.source import ModelSource

SIZES = ("hidden_size", "num_hidden_layers", "num_experts_per_tok")


@dataclass(frozen=True)
class Architecture:
    prefix: str  # of its classes' names
    count: str  # the setting that gives the number of experts
    width: str
    block: str = "mlp"
    starts_dense: bool = False  # its first_k_dense_replace layers have no experts
    skips_layers: bool = False  # by decoder_sparse_step and mlp_only_layers


ARCHITECTURES = {
    "deepseek_v3": Architecture("DeepseekV3", "n_routed_experts", "moe_intermediate_size", starts_dense=True),
    "glm4_moe": Architecture("Glm4Moe", "n_routed_experts", "moe_intermediate_size", starts_dense=True),
    "granitemoe": Architecture("GraniteMoe", "num_local_experts", "intermediate_size", "block_sparse_moe"),
    "mixtral": Architecture("Mixtral", "num_local_experts", "intermediate_size"),
    "olmoe": Architecture("Olmoe", "num_experts", "intermediate_size"),
    "qwen2_moe": Architecture("Qwen2Moe", "num_experts", "moe_intermediate_size", skips_layers=True),
    "qwen3_moe": Architecture("Qwen3Moe", "num_experts", "moe_intermediate_size", skips_layers=True),
}


def has_stand_in(config: Mapping[str, Any]) -> bool:
    """Only if config.json leaves no size to transformers' defaults."""
    if (architecture := ARCHITECTURES.get(str(config.get("model_type")))) is None:
        return False
    sizes = [_expert_count(config), *(config.get(name) for name in (*SIZES, architecture.width))]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return False
    has_start = not architecture.starts_dense or isinstance(config.get("first_k_dense_replace"), int)
    return has_start and config.get("hidden_act", "silu") == "silu"


class StandInConfig:
    """config.json. Any other attribute comes from the model's own class."""

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self._stated = {key: value for key, value in stated.items() if key != "quantization_config"}
        vars(self).update(self._stated)
        self.dtype = getattr(torch, str(stated.get("dtype") or stated.get("torch_dtype")), None)
        kind = stated["model_type"]
        self.stands_for = f"transformers.models.{kind}.configuration_{kind}:{ARCHITECTURES[kind].prefix}Config"

    def to_json_string(self) -> str:
        return json.dumps(self._stated)

    @cached_property
    def _own(self) -> Any:
        config = pkgutil.resolve_name(self.stands_for).from_dict(dict(self._stated))
        config._experts_implementation = "eager"
        return config

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as for a copy, which is still empty
            raise AttributeError(name)
        return getattr(self._own, name)


class StandInExperts(nn.Module):
    stands_for: str

    def __init__(self, config: StandInConfig, count: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.act_fn = config, nn.SiLU()
        self.num_experts, self.hidden_dim, self.intermediate_dim = count, config.hidden_size, width
        self.has_gate = self.is_concatenated = True
        self.has_bias = self.has_post_expert_norm = self.is_transposed = self._is_expert_parallel = False
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * width, self.hidden_dim, dtype=dtype, device="meta"))
        self.down_proj = nn.Parameter(torch.empty(count, self.hidden_dim, width, dtype=dtype, device="meta"))

    def _default_apply_gate(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    _apply_gate = _default_apply_gate

    def forward(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        return inspect.unwrap(pkgutil.resolve_name(self.stands_for).forward)(self, *arguments, **named)


class StandInSource(ModelSource):
    """Its skeleton holds the routed experts and nothing else."""

    is_whole = False

    def file(self, name: str) -> Path | None:
        return self.files.path(name)

    def _read_config(self) -> StandInConfig:
        return StandInConfig(self.files.config)

    def _build_skeleton(self) -> nn.Module:
        stated, kind = self.files.config, self.config.model_type
        architecture, name = ARCHITECTURES[kind], f"{ARCHITECTURES[kind].prefix}Experts"
        experts = type(name, (StandInExperts,), {"stands_for": f"transformers.models.{kind}.modeling_{kind}:{name}"})
        layers = nn.ModuleDict()
        for number in range(stated["num_hidden_layers"]):
            if _has_experts(architecture, stated, number):
                block = nn.Module()
                block.experts = experts(self.config, _expert_count(stated), stated[architecture.width], self.dtype)
                layers[str(number)] = nn.ModuleDict({architecture.block: block})
        return nn.ModuleDict({"model": nn.ModuleDict({"layers": layers})})


def _expert_count(config: Mapping[str, Any]) -> Any:
    """transformers saves some under another name than they were published with."""
    return config.get(ARCHITECTURES[config["model_type"]].count, config.get("num_local_experts"))


def _has_experts(architecture: Architecture, config: Mapping[str, Any], number: int) -> bool:
    if architecture.starts_dense:
        return number >= config["first_k_dense_replace"]
    if architecture.skips_layers:
        is_due = (number + 1) % (config.get("decoder_sparse_step") or 1) == 0
        return is_due and number not in (config.get("mlp_only_layers") or ())
    return True
