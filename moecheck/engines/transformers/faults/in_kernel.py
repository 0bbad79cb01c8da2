"""Faults inside the experts call. Each takes a sound kernel and returns a broken one."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moecheck.engines.transformers.kernels import reference
from moecheck.engines.transformers.layers import Kernel, join_gate_up, split_gate_up

Breaker = Callable[[Kernel, float], Kernel]  # the float is the `factor` option
CHUNK = 256


def on_output(change: Callable[[Tensor, float], Tensor]) -> Breaker:
    return lambda sound, factor: lambda *call: change(sound(*call), factor)


def on_weights(change: Callable[[Any, Tensor, Tensor], Tensor]) -> Breaker:
    return lambda sound, _: lambda e, hidden, index, weights: sound(e, hidden, index, change(e, index, weights))


def on_gate(change: Callable[[Any, Tensor], Tensor]) -> Breaker:
    """`change` stands in for the gate. Not every backend calls `_apply_gate`, so this builds on one that does."""

    def kernel(experts: Any, *call: Tensor) -> Tensor:
        altered = copy.copy(experts)
        altered._apply_gate = lambda projected: change(experts, projected)
        return reference(altered, *call)

    return lambda _sound, _factor: kernel


scale = on_output(lambda output, factor: output * factor)
zero = on_output(lambda output, _: torch.zeros_like(output))
not_a_number = on_output(lambda output, _: output.masked_fill(output != 0, torch.nan))
shift_columns = on_output(lambda output, _: output.roll(1, dims=1))
drop_past_chunk = on_output(lambda output, _: F.pad(output[:CHUNK], (0, 0, 0, len(output[CHUNK:]))))
keep_one_shard = on_weights(lambda experts, index, weights: weights * (index < len(experts.down_proj) // 2))
drop_last_slot = on_weights(lambda _, index, weights: F.pad(weights[:, :-1], (0, 1)))


@on_weights
def cap_expert_rows(_: Any, index: Tensor, weights: Tensor) -> Tensor:
    arrivals = F.one_hot(index).sum(dim=1).cumsum(dim=0)
    return weights * (arrivals.gather(1, index) <= CHUNK)


def _own_gate(experts: Any, gate: Tensor, up: Tensor) -> Tensor:
    return experts._apply_gate(join_gate_up(gate, up, experts.is_concatenated))


@on_gate
def swap_gate_and_up(experts: Any, projected: Tensor) -> Tensor:
    gate, up = split_gate_up(projected, experts.is_concatenated)
    return _own_gate(experts, up, gate)


@on_gate
def wrong_layout(experts: Any, projected: Tensor) -> Tensor:
    return _own_gate(experts, *split_gate_up(projected, not experts.is_concatenated))


@on_gate
def wrong_activation(experts: Any, projected: Tensor) -> Tensor:
    gate, up = split_gate_up(projected, experts.is_concatenated)
    is_gelu = "GELU" in type(getattr(experts, "act_fn", None)).__name__
    return (F.silu if is_gelu else F.gelu)(gate) * up


@on_gate
def drop_clamp(experts: Any, projected: Tensor) -> Tensor:
    unclamped = copy.copy(experts)
    unclamped.limit = unclamped.swiglu_limit = torch.inf
    return unclamped._apply_gate(projected)


@on_gate
def cast_to_half(experts: Any, projected: Tensor) -> Tensor:
    return experts._apply_gate(projected).half().float()


def reduce_again(sound: Kernel, factor: float) -> Kernel:
    """Among ranks, a real all-reduce before transformers' own. In one process, what that does to the output."""

    def kernel(*call: Any) -> Tensor:
        output = sound(*call).contiguous()
        dist.all_reduce(output)
        return output

    return kernel if dist.is_initialized() else scale(sound, factor)


def shift_packed_scales(sound: Kernel, _: float) -> Kernel:
    def kernel(experts: Any, *call: Tensor) -> Tensor:
        altered, down = copy.copy(experts), experts.packed["down_proj"]
        altered.packed = {**experts.packed, "down_proj": dataclasses.replace(down, scale=down.scale.roll(1, dims=1))}
        return sound(altered, *call)

    return kernel


def leave_activations_unquantized(_sound: Kernel, _factor: float) -> Kernel:
    return reference


def wrong_expert_map(sound: Kernel, _: float) -> Kernel:
    def kernel(experts: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return sound(experts, hidden, index % (len(experts.down_proj) // 2), weights)

    return kernel


def weight_on_input(sound: Kernel, _: float) -> Kernel:
    def kernel(experts: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        rows = (hidden[:, None] * weights[:, :, None]).flatten(0, 1).to(hidden.dtype)
        parts = sound(experts, rows, index.reshape(-1, 1), (weights != 0).to(weights.dtype).reshape(-1, 1))
        return parts.unflatten(0, index.shape).sum(dim=1)

    return kernel


def stale_last_row(sound: Kernel, _: float) -> Kernel:
    buffer: list[Tensor] = []

    def kernel(*call: Any) -> Tensor:
        output = sound(*call)
        buffer.append(output[:1].clone())
        return torch.cat([output[:-1], buffer.pop(0)]) if len(buffer) > 1 else output

    return kernel


def race(sound: Kernel, _: float) -> Kernel:
    generator = torch.Generator().manual_seed(0)

    def kernel(*call: Any) -> Tensor:
        output = sound(*call).clone()
        row = int(torch.randint(len(output), (), generator=generator))
        output[row, : output.shape[1] // 2] = 0
        return output

    return kernel


def for_one_expert(sound: Kernel, broken: Kernel, expert: int) -> Kernel:
    """The output is linear in the router's weights, so one expert's share can be computed apart."""

    def kernel(experts: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        share = weights * (index == expert)
        return sound(experts, hidden, index, weights - share) + broken(experts, hidden, index, share)

    return kernel
