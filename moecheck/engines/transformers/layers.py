"""Finding a model's MoE layers, and seeing their weights in one layout whatever the architecture's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from moecheck.architectures import MoeSpec
from moecheck.auditor.from_spec import BlockTensors, Described, describe, held_dtype
from moecheck.auditor.model import Expert, Matrix
from moecheck.auditor.protocol import Call
from moecheck.formats.experts import NOT_THE_TEXT_MODEL, layer_number

# transformers' signature: (experts, hidden_states [T, H], top_k_index [T, K], top_k_weights [T, K]) -> [T, H]
Kernel = Callable[[Any, Tensor, Tensor, Tensor], Tensor]
LayerCall = Callable[["MoeLayer", Call], Tensor]

# `use_experts_implementation` sets these on every module that it decorates.
INTERFACE_FLAGS = ("has_gate", "has_bias", "is_transposed")


@dataclass(frozen=True, eq=False)
class MoeLayer:
    number: int  # as in the checkpoint's names
    path: str
    experts: Any
    block: nn.Module  # holds the experts, and as a rule the router and any shared expert
    shares: int = 1  # the ranks that split the layer's experts, of which `experts` then holds one rank's
    first_expert: int = 0
    # Noted at the start, since a kernel may repack the weights into any shape.
    expert_count: int = field(init=False)
    hidden_size: int = field(init=False)
    width: int = field(init=False)

    def __post_init__(self) -> None:
        count, hidden_size, width = self.oriented(self.experts.down_proj).shape
        vars(self).update(expert_count=count, hidden_size=hidden_size, width=width)

    @cached_property
    def device(self) -> torch.device:
        return next(tensor.device for tensor in self.block.parameters() if not tensor.is_meta)

    @property
    def router(self) -> nn.Module | None:
        """The module that picks the experts. A bare Linear gives only logits, and the block picks."""
        children = (getattr(self.block, name, None) for name in ("router", "gate"))
        return next((child for child in children if isinstance(child, nn.Module) and hasattr(child, "top_k")), None)

    @property
    def span(self) -> slice:
        return slice(self.first_expert, self.first_expert + self.expert_count)

    @property
    def is_concatenated(self) -> bool:
        return getattr(self.experts, "is_concatenated", True)

    @property
    def matrix_names(self) -> list[str]:
        return ["gate_up_proj" if self.experts.has_gate else "up_proj", "down_proj"]

    @property
    def stacked_names(self) -> tuple[str, ...]:
        """Of the tensors that have a part for each expert."""
        return (*self.matrix_names, *(f"{name}_bias" for name in self.matrix_names))

    def around_experts(self) -> dict[str, Tensor]:
        """The block's other tensors."""
        prefix = self.path.rpartition(".")[2] + "."
        return {name: tensor for name, tensor in self.block.state_dict().items() if not name.startswith(prefix)}

    def described(self, spec: MoeSpec, around: Mapping[str, Tensor], dtype: torch.dtype) -> Described:
        """`around` has the block's tensors. The routed scale is where transformers' own code applies it."""
        held = as_held(spec, around, dtype)
        tensors = BlockTensors(held, held.__getitem__)
        found = describe(spec, self.number, (self.expert_count, self.hidden_size), tensors, dtype)
        if not (spec.scale_on_output and found.router):
            return found
        block = found.block and replace(found.block, routed_scale=spec.routed_scale)
        return replace(found, router=replace(found.router, scale=1.0), block=block)

    def run_block(self, hidden_states: Tensor, token_ids: Tensor | None) -> Tensor:
        if norm := getattr(self.block, "pre_feedforward_layernorm_2", None):  # Gemma 4's layer has no block
            _, topk_weights, topk_ids = self.block.router(hidden_states)  # type: ignore[operator]
            return self.experts(norm(hidden_states), topk_ids, topk_weights)
        further = [] if token_ids is None else [token_ids.to(hidden_states.device)[None]]
        output = self.block(hidden_states[None], *further)
        return (output[0] if isinstance(output, tuple) else output).reshape(hidden_states.shape)

    def expert(self, tensors: Mapping[str, Tensor], number: int, scales: Mapping[str, Tensor] | None = None) -> Expert:
        """In the oracle's layout, from `tensors` like the module's. `scales` are global ones, [E, out, 1]."""

        def matrix(name: str) -> Matrix:
            bias, scale = tensors.get(f"{name}_bias"), scales[name][number, :, 0] if scales else None
            parts = [self.oriented(tensors[name][number]), None if bias is None else bias[number], scale]
            if name == "gate_up_proj" and not self.is_concatenated:
                parts = [None if part is None else torch.cat([part[0::2], part[1::2]]) for part in parts]
            return Matrix(*parts)  # type: ignore[arg-type]

        first, second = self.matrix_names
        return matrix(first), matrix(second)

    def oriented(self, matrices: Tensor) -> Tensor:
        """From the module's layout to [E, out, in]."""
        return matrices.mT if self.experts.is_transposed else matrices

    def projections(self, tensors: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Views [E, out, in] named gate (if any), up and down, of the loaded weights or of `tensors` like them."""
        tensors = tensors or dict(self.experts.named_parameters())
        oriented = {name: self.oriented(tensors[name].data) for name in self.matrix_names}
        if not self.experts.has_gate:
            return {"up": oriented["up_proj"], "down": oriented["down_proj"]}
        gate, up = split_gate_up(oriented["gate_up_proj"], self.is_concatenated)
        return {"gate": gate, "up": up, "down": oriented["down_proj"]}


def as_held(spec: MoeSpec, stored: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor.to(held_dtype(spec, name, tensor, dtype)) for name, tensor in stored.items()}


def split_gate_up(fused: Tensor, concatenated: bool) -> tuple[Tensor, ...]:
    """Split along dimension 1."""
    return fused.chunk(2, dim=1) if concatenated else (fused[:, ::2], fused[:, 1::2])


def join_gate_up(gate: Tensor, up: Tensor, concatenated: bool) -> Tensor:
    return torch.cat([gate, up], dim=1) if concatenated else torch.stack([gate, up], dim=2).flatten(1, 2)


def find_moe_layers(model: nn.Module) -> list[MoeLayer]:
    layers: list[MoeLayer] = []
    for path, module in model.named_modules():
        if all(hasattr(module, flag) for flag in INTERFACE_FLAGS) and hasattr(module, "down_proj"):
            if NOT_THE_TEXT_MODEL.search(path):
                continue
            number = layer_number(path)
            block = model.get_submodule(path.rpartition(".")[0])
            layers.append(MoeLayer(len(layers) if number is None else number, path, module, block))
    return layers
