"""What a MoE layer should return, in fp32. It calls nothing that a backend calls, `reference` included.

Shapes: T tokens, K slots a token, H hidden, I intermediate, n the rows of one expert.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from moecheck.engines.transformers.activations import ActivationFormat
from moecheck.engines.transformers.layers import MoeLayer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": lambda x: x * x.sigmoid(),
    "GELU": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "tanh GELU": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "ReLU": lambda x: x.clamp(min=0),
    "squared ReLU": lambda x: x.clamp(min=0) ** 2,
    "sigmoid": lambda x: x.sigmoid(),
    "no activation": lambda x: x,
}
ACTIVATION_OF_MODULE = {
    "SiLU": "SiLU",
    "SiLUActivation": "SiLU",
    "GELUActivation": "GELU",
    "GELUTanh": "tanh GELU",
    "NewGELUActivation": "tanh GELU",
    "ReLU": "ReLU",
    "ReLUSquaredActivation": "squared ReLU",
}
MAX_HEADROOM = 0.25


@dataclass(frozen=True)
class Oracle:
    """The fields after `activations` are off in a true oracle. Explanations turn them on to model a mistake."""

    layer: MoeLayer
    activation: Callable[[Tensor], Tensor] | None  # None: unknown here, so the architecture's own gate is borrowed
    up_offset: float = 0.0
    limit: float | None = None
    packed: bool = False  # the kernel has the weights exactly, and the dense ones here are rounded to their dtype
    activations: ActivationFormat | None = None  # how the rows that go into each matrix are quantized
    swap_gate_and_up: bool = False
    other_layout: bool = False
    drop_bias: bool = False
    weight_on_input: bool = False
    round_to: torch.dtype = torch.float32
    dither: torch.Generator | None = None  # rounds at random, as another honest kernel might

    @classmethod
    def of(cls, layer: MoeLayer) -> Self:
        experts = layer.experts
        activation = ACTIVATIONS.get(ACTIVATION_OF_MODULE.get(type(getattr(experts, "act_fn", None)).__name__, ""))
        if not experts.has_gate or experts._apply_gate.__name__ == "_default_apply_gate":
            return cls(layer, activation)
        limit = getattr(experts, "limit", getattr(experts, "swiglu_limit", None))
        alpha = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", None))
        guess = cls(layer, activation, limit=limit)
        if alpha is not None:
            guess = cls(layer, lambda x: x * (alpha * x).sigmoid(), up_offset=1.0, limit=limit)
        return guess if guess._gates_like_architecture() else cls(layer, None)

    @property
    def borrows_code(self) -> bool:
        return self.activation is None or getattr(self.layer.experts, "has_post_expert_norm", False)

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def __call__(self, hidden: Tensor, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The output [T, H], and the size [T] that its error is relative to.

        Where experts cancel, rounding errors do not, so the size is never less than that of the parts.
        """
        hidden, weights = hidden.float(), weights.float()
        total, energy = torch.zeros_like(hidden), hidden.new_zeros(len(hidden))
        tokens, slots = weights.nonzero(as_tuple=True)
        experts, order = index[tokens, slots].sort(stable=True)
        present, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))
        groups = tokens[order].split(counts), weights[tokens, slots][order, None].split(counts)
        for expert, rows, shares in zip(present, *groups, strict=True):
            if self.weight_on_input:
                part = self.expert_output(expert, hidden[rows] * shares)
            else:
                part = self._round(self.expert_output(expert, hidden[rows]) * shares)
            total.index_add_(0, rows, part)
            energy.index_add_(0, rows, part.square().sum(dim=1))
        return self._round(total), torch.maximum(total.norm(dim=1), energy.sqrt())

    def expert_output(self, expert: int, rows: Tensor) -> Tensor:
        experts = self.layer.experts
        output = self._linear("down_proj", expert, self._round(self._gate(self.first_projection(expert, rows))))
        if getattr(experts, "has_post_expert_norm", False):
            ids = torch.full((len(rows),), expert, device=rows.device)
            return experts._apply_post_expert_norm(output, ids).float()
        return output

    def first_projection(self, expert: int, rows: Tensor) -> Tensor:
        return self._linear("gate_up_proj" if self.layer.experts.has_gate else "up_proj", expert, rows)

    def _linear(self, name: str, expert: int, rows: Tensor) -> Tensor:
        experts, rows = self.layer.experts, self._quantize(rows)
        matrix = getattr(experts, name)[expert].float()
        output = ((matrix.T if experts.is_transposed else matrix) @ rows.T).T
        if experts.has_bias and not self.drop_bias:
            output = output + getattr(experts, f"{name}_bias")[expert].float()
        return self._round(output)

    def _gate(self, projected: Tensor) -> Tensor:
        """[n, 2I] -> [n, I], or [n, I] -> [n, I] without a gate."""
        experts = self.layer.experts
        if not experts.has_gate:
            return (self.activation or experts.act_fn)(projected)
        if self.activation is None:
            return experts._apply_gate(projected)
        concatenated = getattr(experts, "is_concatenated", True) != self.other_layout
        gate, up = projected.chunk(2, dim=1) if concatenated else (projected[:, 0::2], projected[:, 1::2])
        if self.swap_gate_and_up:
            gate, up = up, gate
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self.activation(gate) * (up + self.up_offset)

    def _quantize(self, rows: Tensor) -> Tensor:
        if self.dither is None:
            return self.activations.round_trip(rows) if self.activations else rows
        if self.activations:
            return self.activations.round_trip(rows, 1 + MAX_HEADROOM * self._draw(rows, len(rows), 1, 1))
        # To a product, noise on one factor is as noise on the other, and the rows are far smaller than the weights.
        return rows * (1 + torch.finfo(self.round_to).eps * (self._draw(rows, *rows.shape) - 0.5))

    def _draw(self, like: Tensor, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.dither).to(like.device)

    def _round(self, values: Tensor) -> Tensor:
        return values.to(self.round_to).float()

    def _gates_like_architecture(self) -> bool:
        experts = self.layer.experts
        width = 2 * self.layer.projections()["up"].shape[1]
        sample = 8 * torch.randn(4, width, generator=torch.Generator().manual_seed(0)).to(experts.down_proj.device)
        return torch.allclose(self._gate(sample), experts._apply_gate(sample), rtol=1e-4, atol=1e-4)
