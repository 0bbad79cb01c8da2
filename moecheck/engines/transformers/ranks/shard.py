"""One rank's part of the model, split by transformers' own plans."""

import os
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moecheck.auditor.protocol import Call
from moecheck.engines.transformers.backends import ON_THIS_RANK
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.devices import weight_bytes
from moecheck.engines.transformers.dispatch import Dispatcher
from moecheck.engines.transformers.kernels import eager
from moecheck.engines.transformers.layers import LayerCall, MoeLayer, find_moe_layers
from moecheck.engines.transformers.memory import require_memory
from moecheck.engines.transformers.ranks import group
from moecheck.engines.transformers.ranks.layout import distributed_config
from moecheck.errors import KernelError, NoVerdict


class ShardDispatcher(Dispatcher):
    """`call` is the whole layer: transformers sends each rank its rows, calls the kernel there, and reduces."""

    def __init__(self, name: str, backend: LayerCall) -> None:
        super().__init__(name, backend)
        self._exchanges: dict[int, Any] = {}
        self._layer_of: dict[nn.Module, MoeLayer] = {}
        self._error: Exception | None = None
        ALL_EXPERTS_FUNCTIONS[ON_THIS_RANK] = self._on_this_rank

    def attach(self, layer: MoeLayer) -> None:
        self._exchanges[layer.number], self._layer_of[layer.experts] = layer.experts.forward, layer
        layer.experts.config._experts_implementation = ON_THIS_RANK
        super().attach(layer)

    def call(self, layer: MoeLayer, call: Call) -> Tensor:
        self._error = None
        output = self._exchanges[layer.number](call.hidden_states, call.topk_ids, call.topk_weights)
        group.raise_together(self._error)
        return output

    def _on_this_rank(self, experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if self._inside:  # a kernel that hands the work back to the module
            return eager(experts, hidden_states, topk_ids, topk_weights)
        try:
            return super().call(self._layer_of[experts], Call(hidden_states, topk_ids, topk_weights))
        except (KernelError, NoVerdict) as error:
            self._error = error
            return torch.zeros_like(hidden_states)  # the other ranks wait in the reduction


class Shard(Deployment):
    dispatcher_class = ShardDispatcher

    def free_bytes(self) -> int:
        sharers = int(os.environ["LOCAL_WORLD_SIZE"]) if self.source.device.type == "cpu" else 1
        return min(group.collect(super().free_bytes() // sharers))

    def loaded_tensors(self, layer: MoeLayer) -> dict[str, Tensor] | None:
        """Gathered on the leader."""
        if any(group.collect(self.is_repacked(layer))):
            return None
        tensors = layer.experts.state_dict()
        for name, whole in self.whole(layer).experts.state_dict().items():
            if (part := tensors[name]).shape != whole.shape:
                tensors[name] = part.new_empty(whole.shape) if group.is_leader() else part
                dist.gather(part.contiguous(), list(tensors[name].split(len(part))) if group.is_leader() else None)
        return tensors

    def _load(self, **_: Any) -> Any:
        device = self.source.device
        require_memory(weight_bytes(self.source.skeleton, self.source.dtype) // dist.get_world_size(), device)
        # transformers puts ranks on the accelerator that torch was built for, even where there is none.
        with patch.object(torch._C, "_get_accelerator", return_value=torch.device(device.type)):
            return super()._load(distributed_config=distributed_config(self.target))

    def _find_layers(self, model: Any) -> list[MoeLayer]:
        """From here on, a layer's weights are plain tensors that hold this rank's experts."""
        for module in (module for layer in find_moe_layers(model) for module in layer.experts.modules()):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if isinstance(parameter, DTensor):
                    setattr(module, name, nn.Parameter(parameter.to_local(), requires_grad=False))
        return [self._placed(layer) for layer in find_moe_layers(model)]  # anew, for the local shapes

    def _placed(self, layer: MoeLayer) -> MoeLayer:
        shares = self.whole(layer).expert_count // layer.expert_count
        return replace(layer, shares=shares, first_expert=dist.get_rank() % shares * layer.expert_count)
