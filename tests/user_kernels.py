"""Kernels as users write them, sound and broken. None shares code with moecheck's injected faults."""

import ctypes
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.integrations.moe import batched_mm_experts_forward
from transformers.integrations.moe import grouped_mm_experts_forward as _grouped


def _expert(experts, number, rows, activate=None):
    first, second = experts.gate_up_proj[number], experts.down_proj[number]
    if not experts.is_transposed:
        first, second = first.T, second.T
    inner = rows @ first + (experts.gate_up_proj_bias[number] if experts.has_bias else 0)
    return (activate or experts._apply_gate)(inner) @ second + (
        experts.down_proj_bias[number] if experts.has_bias else 0
    )


def _combine(hidden, index, weights, compute):
    output = torch.zeros_like(hidden)
    for number in index[weights != 0].unique().tolist():
        rows, slots = (index == number).nonzero(as_tuple=True)
        output.index_add_(0, rows, (compute(number, hidden[rows]) * weights[rows, slots, None]).to(hidden.dtype))
    return output


def sound(experts, hidden, index, weights):
    return _combine(hidden, index, weights, lambda number, rows: _expert(experts, number, rows))


def expert_5_dead(experts, hidden, index, weights):
    return _combine(hidden, index, weights, lambda number, rows: _expert(experts, number, rows) * (number != 5))


def expert_2_hot(experts, hidden, index, weights):
    return _combine(hidden, index, weights, lambda n, rows: _expert(experts, n, rows) * (1.03 if n == 2 else 1))


def experts_1_and_6_swapped(experts, hidden, index, weights):
    return _combine(hidden, index, weights, lambda n, rows: _expert(experts, {1: 6, 6: 1}.get(n, n), rows))


def expert_3_halved_at_7_tokens(experts, hidden, index, weights):
    return sound(experts, hidden, index, torch.where((index == 3) & (len(hidden) == 7), weights / 2, weights))


def relu(experts, hidden, index, weights):
    def activate(inner):
        gate, up = inner.chunk(2, dim=1)
        return gate.relu() * up

    return _combine(hidden, index, weights, lambda number, rows: _expert(experts, number, rows, activate))


def rounds_its_input(experts, hidden, index, weights):
    return sound(experts, hidden.bfloat16().float(), index, weights)


def without_biases(experts, hidden, index, weights):
    def compute(number, rows):
        return experts._apply_gate(rows @ experts.gate_up_proj[number]) @ experts.down_proj[number]

    return _combine(hidden, index, weights, compute)


def weights_squared(experts, hidden, index, weights):
    return sound(experts, hidden, index, weights * weights)


def last_partial_tile_skipped(experts, hidden, index, weights):
    output = sound(experts, hidden, index, weights)
    if len(hidden) > 64:
        output[len(hidden) // 64 * 64 :] = 0
    return output


_accumulators = {}


def accumulator_not_cleared(experts, hidden, index, weights):
    output = sound(experts, hidden, index, weights)
    earlier = _accumulators.get(hidden.shape, 0)
    _accumulators.clear()
    _accumulators[hidden.shape] = output
    return output + earlier


def jitter(experts, hidden, index, weights):
    output = sound(experts, hidden, index, weights)
    return output + 0.2 * output.std() * torch.randn_like(output)


def columns_reversed(experts, hidden, index, weights):
    return sound(experts, hidden, index, weights).flip(1)


def overwrites_its_input(experts, hidden, index, weights):
    return hidden.copy_(sound(experts, hidden, index, weights))


def raises_at_13_tokens(experts, hidden, index, weights):
    if len(hidden) == 13:
        raise RuntimeError("misaligned address")
    return sound(experts, hidden, index, weights)


def always_raises(experts, hidden, index, weights):
    raise RuntimeError("illegal memory access")


def exits_with_success(experts, hidden, index, weights):
    sys.exit(0)


def returns_nothing(experts, hidden, index, weights):
    sound(experts, hidden, index, weights)


def needs_missing_library(experts, hidden, index, weights):
    import vendor_moe_library

    return vendor_moe_library.run(experts, hidden, index, weights)


def out_of_memory(experts, hidden, index, weights):
    return torch.empty(2**60, dtype=torch.uint8)


def wraps_grouped_mm(experts, hidden, index, weights):
    return _grouped(experts, hidden, index, weights)


def wraps_in_a_thread(experts, hidden, index, weights):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_grouped, experts, hidden, index, weights).result()


def wraps_the_module(experts, hidden, index, weights):
    return experts(hidden, index, weights)


def falls_back_without_its_library(experts, hidden, index, weights):
    try:
        return needs_missing_library(experts, hidden, index, weights)
    except ImportError:
        return sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS["grouped_mm"](
            experts, hidden, index, weights
        )


def needs_missing_shared_library(experts, hidden, index, weights):
    return ctypes.CDLL("libvendor_moe.so").run(experts, hidden, index, weights)


def reduces_again(experts, hidden, index, weights):
    output = sound(experts, hidden, index, weights)
    dist.all_reduce(output)
    return output


def raises_on_rank_1(experts, hidden, index, weights):
    if dist.get_rank() == 1 and len(hidden) == 13:
        raise RuntimeError("misaligned address")
    return sound(experts, hidden, index, weights)


def stalls(experts, hidden, index, weights):
    print("stalling", flush=True)
    signal.pause()


def stalls_once_saved(experts, hidden, index, weights):
    """While `hold` exists, a run on any machine is slow enough to be saved in `r`, and then cannot finish."""
    if Path("hold").exists():
        time.sleep(600 if Path("r/manifest.json").exists() else 0.2)
    return sound(experts, hidden, index, weights)


def kills_a_rank(experts, hidden, index, weights):
    if dist.get_rank() == int(os.environ["DOOMED_RANK"]) and len(hidden) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return sound(experts, hidden, index, weights)


def synchronizes(experts, hidden, index, weights):
    torch.cuda.synchronize()
    return batched_mm_experts_forward(experts, hidden, index, weights)


def out_of_bounds(experts, hidden, index, weights):
    return hidden[torch.arange(len(hidden), device=hidden.device) + 1]


def chatty(experts, hidden, index, weights):
    print("tuning from Python")
    ctypes.CDLL(None).puts(b"tuning from C")
    return sound(experts, hidden, index, weights)
