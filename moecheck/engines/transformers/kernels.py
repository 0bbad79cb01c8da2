"""The two plain kernels that transformers' registry lacks."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moecheck.engines.transformers.layers import Kernel
from moecheck.formats.activations import ActivationFormat

Multiply = Callable[[Any, str, int, Tensor], Tensor]  # experts, a matrix's name, an expert, rows [n, in] -> [n, out]


def eager(experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """The architecture's own loop."""
    return inspect.unwrap(type(experts).forward)(experts, hidden_states, topk_ids, topk_weights)


def reference(experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """A plain loop over the experts in fp32, whatever the model's dtype."""
    return loop_over_experts(experts, hidden_states.float(), topk_ids, topk_weights, multiply_in_fp32).to(
        hidden_states.dtype
    )


def reference_with(activations: ActivationFormat) -> Kernel:
    def multiply(experts: Any, name: str, expert: int, rows: Tensor) -> Tensor:
        return multiply_in_fp32(experts, name, expert, activations.round_trip(rows))

    def kernel(experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return loop_over_experts(experts, hidden_states.float(), topk_ids, topk_weights, multiply).to(
            hidden_states.dtype
        )

    return kernel


def loop_over_experts(
    experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor, multiply: Multiply
) -> Tensor:
    output = torch.zeros_like(hidden_states, dtype=torch.float32)
    # Among ranks, the number after the last stands for another rank's expert.
    for expert in topk_ids[topk_ids < len(experts.down_proj)].unique().tolist():
        rows, slots = torch.where(topk_ids == expert)
        result = feed_forward(
            experts, hidden_states[rows], topk_ids[rows, slots], _of_expert(multiply, experts, expert)
        )
        output.index_add_(0, rows, result.float() * topk_weights[rows, slots, None].float())
    return output.to(hidden_states.dtype)


def feed_forward(experts: Any, rows: Tensor, owners: Tensor, multiply: Callable[[str, Tensor], Tensor]) -> Tensor:
    """Everything between and after the two matrices. `owners` has each row's expert."""

    def project(name: str, inputs: Tensor) -> Tensor:
        product = multiply(name, inputs)
        return product + getattr(experts, f"{name}_bias")[owners] if experts.has_bias else product

    inner = project("gate_up_proj" if experts.has_gate else "up_proj", rows)
    result = project("down_proj", experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(result, owners) if has_norm else result


def _of_expert(multiply: Multiply, experts: Any, expert: int) -> Callable[[str, Tensor], Tensor]:
    return lambda name, rows: multiply(experts, name, expert, rows)


def multiply_in_fp32(experts: Any, name: str, expert: int, rows: Tensor) -> Tensor:
    weight = getattr(experts, name)[expert].float()
    return rows @ (weight if experts.is_transposed else weight.T)
