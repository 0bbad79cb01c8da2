"""The two kernels that transformers' registry lacks."""

import inspect
from typing import Any

import torch
from torch import Tensor


def eager(experts: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """The architecture's own loop."""
    return inspect.unwrap(type(experts).forward)(experts, hidden, index, weights)


def reference(experts: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """A plain loop over the experts in fp32, whatever the model's dtype."""
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in index.unique().tolist():
        rows, slots = torch.where(index == expert)
        inner = _project(experts, "gate_up_proj" if experts.has_gate else "up_proj", expert, hidden[rows].float())
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        result = _project(experts, "down_proj", expert, inner)
        if getattr(experts, "has_post_expert_norm", False):
            result = experts._apply_post_expert_norm(result, index[rows, slots])
        output.index_add_(0, rows, result.float() * weights[rows, slots, None].float())
    return output.to(hidden.dtype)


def _project(experts: Any, name: str, expert: int, rows: Tensor) -> Tensor:
    weight = getattr(experts, name)[expert].float()
    result = rows @ (weight if experts.is_transposed else weight.T)
    return result + getattr(experts, f"{name}_bias")[expert].float() if experts.has_bias else result
