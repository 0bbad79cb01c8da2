"""Faults inside the experts' call, and changes that alter only its rounding."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moecheck.auditor import mistakes
from moecheck.auditor.model import Activation
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.protocol import Call

Run = Callable[[Call], Tensor]
CHUNK = 256
HARMLESS_CHUNK, HARMLESS_TILE = 100, 8


@dataclass(frozen=True)
class Kernel:
    """A correct kernel, for a fault to break."""

    run: Run
    oracle: Callable[[], Oracle]  # on the kernel's own weights
    expert_count: int
    factor: float = 1.0  # the option of that name
    memory: list[Tensor] = field(default_factory=list)  # lasts from call to call

    def exact(self, call: Call, oracle: Oracle | None = None) -> Tensor:
        # Among ranks, the number after the last stands for another rank's expert.
        weights = call.topk_weights * (call.topk_ids < self.expert_count)
        return (oracle or self.oracle())(replace(call, topk_weights=weights))[0]

    def as_if(self, call: Call, wrong: Tensor) -> Tensor:
        """For a fault deeper than a call can reach: the kernel's own output, moved as far as `wrong` is from exact."""
        return (self.run(call) + (wrong - self.exact(call))).to(call.hidden_states.dtype)

    def rerouted(self, call: Call, **routing: Tensor) -> Tensor:
        if call.router_logits is None:
            return self.run(replace(call, **routing))
        return self.as_if(call, self.exact(replace(call, **routing)))

    def with_activation(self, call: Call, change: Callable[[Activation], Callable[[Tensor], Tensor]]) -> Tensor:
        oracle = self.oracle()
        return self.as_if(
            call, self.exact(call, replace(oracle, activation=Activation(change(oracle.activation), gated=False)))
        )


KernelFault = Callable[[Kernel, Call], Tensor]


def scale(kernel: Kernel, call: Call) -> Tensor:
    return kernel.run(call) * kernel.factor


def zero(kernel: Kernel, call: Call) -> Tensor:
    return torch.zeros_like(kernel.run(call))


def not_a_number(kernel: Kernel, call: Call) -> Tensor:
    output = kernel.run(call)
    return output.masked_fill(output != 0, torch.nan)


def shift_columns(kernel: Kernel, call: Call) -> Tensor:
    return kernel.run(call).roll(1, dims=1)


def drop_past_chunk(kernel: Kernel, call: Call) -> Tensor:
    return F.pad(kernel.run(call)[:CHUNK], (0, 0, 0, len(call[CHUNK:])))


def keep_one_shard(kernel: Kernel, call: Call) -> Tensor:
    return kernel.rerouted(call, topk_weights=call.topk_weights * (call.topk_ids < kernel.expert_count // 2))


def drop_last_slot(kernel: Kernel, call: Call) -> Tensor:
    return kernel.rerouted(call, topk_weights=F.pad(call.topk_weights[:, :-1], (0, 1)))


def cap_expert_rows(kernel: Kernel, call: Call) -> Tensor:
    arrivals = call.topk_ids.new_zeros(len(call), kernel.expert_count + 1).scatter(1, call.topk_ids, 1).cumsum(dim=0)
    return kernel.rerouted(call, topk_weights=call.topk_weights * (arrivals.gather(1, call.topk_ids) <= CHUNK))


def wrong_expert_map(kernel: Kernel, call: Call) -> Tensor:
    return kernel.rerouted(call, topk_ids=call.topk_ids % (kernel.expert_count // 2))


def swap_gate_and_up(kernel: Kernel, call: Call) -> Tensor:
    return kernel.with_activation(call, lambda right: lambda projected: right(mistakes.swap_halves(projected)))


def wrong_layout(kernel: Kernel, call: Call) -> Tensor:
    return kernel.with_activation(call, lambda right: lambda projected: right(mistakes.as_if_interleaved(projected)))


def wrong_activation(kernel: Kernel, call: Call) -> Tensor:
    def other(right: Activation) -> Activation:
        sample = torch.linspace(-3, 3, 7)
        is_gelu = right.gated and torch.allclose(right.function(sample), F.gelu(sample), atol=0.01)
        return Activation(F.silu if is_gelu else F.gelu)

    return kernel.with_activation(call, other)


def drop_clamp(kernel: Kernel, call: Call) -> Tensor:
    return kernel.with_activation(call, lambda right: replace(right, limit=None))


def cast_to_half(kernel: Kernel, call: Call) -> Tensor:
    return kernel.with_activation(call, lambda right: lambda projected: right(projected).half().float())


def weight_on_input(kernel: Kernel, call: Call) -> Tensor:
    parts = kernel.exact(mistakes.weight_on_input(call))
    return kernel.as_if(call, parts.unflatten(0, call.topk_ids.shape).sum(dim=1))


def leave_activations_unquantized(kernel: Kernel, call: Call) -> Tensor:
    return kernel.exact(call).to(call.hidden_states.dtype)


def reduce_again(kernel: Kernel, call: Call) -> Tensor:
    """Among ranks, a real all-reduce before the engine's own. In one process, what that does to the output."""
    if not dist.is_initialized():
        return scale(kernel, call)
    output = kernel.run(call).contiguous()
    dist.all_reduce(output)
    return output


def stale_last_row(kernel: Kernel, call: Call) -> Tensor:
    output = kernel.run(call)
    kernel.memory.append(output[:1].clone())
    return torch.cat([output[:-1], kernel.memory.pop(0)]) if len(kernel.memory) > 1 else output


def race(kernel: Kernel, call: Call) -> Tensor:
    output = kernel.run(call).clone()
    kernel.memory.append(torch.empty(0))
    row = int(torch.randint(len(output), (), generator=torch.Generator().manual_seed(len(kernel.memory))))
    output[row, : output.shape[1] // 2] = 0
    return output


def in_one_expert(fault: KernelFault, expert: int, kernel: Kernel, call: Call) -> Tensor:
    """The output is linear in the router's weights, so one expert's share can be computed apart."""
    share = Call(call.hidden_states, call.topk_ids, call.topk_weights * (call.topk_ids == expert))
    if call.router_logits is None:
        return kernel.rerouted(call, topk_weights=call.topk_weights - share.topk_weights) + fault(kernel, share)
    change = fault(replace(kernel, run=kernel.exact), share) - kernel.exact(share)
    return (kernel.run(call) + change).to(call.hidden_states.dtype)


def _reversed_slots(run: Run, call: Call) -> Tensor:
    return run(replace(call, topk_ids=call.topk_ids.flip(1), topk_weights=call.topk_weights.flip(1)))


def _chunked(run: Run, call: Call) -> Tensor:
    # Each is copied, since a kernel may return the same buffer every time.
    return torch.cat(
        [run(call[start : start + HARMLESS_CHUNK]).clone() for start in range(0, len(call), HARMLESS_CHUNK)]
    )


def _padded(run: Run, call: Call) -> Tensor:
    return run(call.map(lambda part: F.pad(part, (0, 0, 0, -len(call) % HARMLESS_TILE))))[: len(call)]


HARMLESS: dict[str, Callable[[Run, Call], Tensor]] = {
    "other summation order": _reversed_slots,
    "chunked calls": _chunked,
    "padded calls": _padded,
}
