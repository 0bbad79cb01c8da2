"""What a layer's experts should return, in fp32. It shares no code and no weights with any engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from moecheck.auditor.matmul import full_precision
from moecheck.auditor.model import Activation, Expert, Matrix, SharedExpert, StoredLayer
from moecheck.auditor.protocol import Call

FIRST, SECOND = 0, 1  # an expert's matrices
MAX_CHANGED_EXPERTS = 8  # at a time


@dataclass(frozen=True)
class Batch:
    """A few experts, and n rows that are sorted by expert."""

    experts: list[Expert]
    counts: list[int]
    owners: Tensor  # [n], each row's expert

    def multiply(self, stage: int, rows: Tensor, change: Callable[[Matrix], Matrix] = lambda matrix: matrix) -> Tensor:
        products = []
        for expert, own_rows in zip(self.experts, rows.split(self.counts), strict=True):
            matrix = change(expert[stage])
            product = (matrix.weight @ own_rows.T).T  # for few rows, much quicker than the other way round
            products.append(product if matrix.bias is None else product + matrix.bias)
        return torch.cat(products)


# One of the two products. `rounding.py` has those that round as kernels do.
Linear = Callable[[Batch, int, Tensor], Tensor]


@dataclass(frozen=True)
class Oracle:
    read_expert: Callable[[int], Expert]  # in fp32
    expert_count: int
    activation: Activation
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None
    experts_held: int = 1
    weight_on_input: bool = False  # only with one slot a token

    @staticmethod
    def of(stored: StoredLayer, expert_count: int) -> "Oracle":
        def read(expert: int) -> Expert:
            first, second = stored.read_expert(expert)
            return first.float(), second.float()

        held = max(1, stored.bytes_held // sum(4 * matrix.weight.numel() for matrix in stored.read_expert(0)))
        read_once = lru_cache(held)(read)
        return Oracle(read_once, expert_count, stored.activation, stored.post_norm, held, stored.weight_on_input)

    @full_precision()
    def __call__(self, call: Call, linear: Linear = Batch.multiply) -> tuple[Tensor, Tensor]:
        """The output [T, H], and the sum of its parts' squares: where experts cancel, rounding errors do not."""
        call = self.as_multiplied(call)
        hidden_states = call.hidden_states.float()
        output, squares = torch.zeros_like(hidden_states), torch.zeros_like(hidden_states)
        for batch, tokens, weights in self.batches(call):
            projected = linear(batch, FIRST, hidden_states[tokens])
            parts = linear(batch, SECOND, self.activation(projected))
            if self.post_norm:
                parts = self.post_norm(parts, batch.owners).float()
            parts = parts * weights[:, None]
            output.index_add_(0, tokens, parts)
            squares.index_add_(0, tokens, parts.square())
        return output, squares

    def as_multiplied(self, call: Call) -> Call:
        """With the rows that the first matrix gets, and the weights that are left for the outputs."""
        if not self.weight_on_input:
            return call
        weights = call.topk_weights.to(call.hidden_states.dtype)
        return Call(call.hidden_states * weights, call.topk_ids, (weights != 0).to(call.topk_weights.dtype))

    def batches(self, call: Call) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        """The slots that have a weight, sorted by expert. With each batch come its rows' tokens and weights."""
        tokens, slots = call.topk_weights.nonzero(as_tuple=True)
        owners, order = call.topk_ids[tokens, slots].sort(stable=True)
        tokens, weights = tokens[order], call.topk_weights[tokens, slots][order].float()
        present, counts = (part.tolist() for part in owners.unique_consecutive(return_counts=True))
        for start in range(0, len(present), self.experts_held):
            end = start + self.experts_held
            rows = slice(sum(counts[:start]), sum(counts[:end]))
            experts = [self.read_expert(expert) for expert in present[start:end]]
            yield Batch(experts, counts[start:end], owners[rows]), tokens[rows], weights[rows]

    def split(self, call: Call) -> Iterator[Call]:
        """Calls whose outputs add up to this one's. The experts of each are few enough to be held at once."""
        for experts in call.topk_ids[call.topk_weights != 0].unique().split(self.experts_held):
            yield replace(call, topk_weights=call.topk_weights.where(torch.isin(call.topk_ids, experts), 0))

    def with_experts(self, change: Callable[[Matrix, Matrix], Expert]) -> "Oracle":
        """The changed ones may be copies, beside the held ones that fill the memory."""
        held = min(self.experts_held, MAX_CHANGED_EXPERTS)
        return replace(self, read_expert=lambda expert: change(*self.read_expert(expert)), experts_held=held)


@full_precision()
def _shared_weights(shared: SharedExpert, hidden_states: Tensor) -> Tensor:
    """[T, 1]: what the shared expert's output is multiplied by."""
    rows = hidden_states.float()
    return torch.ones_like(rows[:, :1]) if shared.gate is None else (rows @ shared.gate.float().T).sigmoid()


def shared_as_routed(shared: SharedExpert, hidden_states: Tensor) -> tuple[Oracle, Call]:
    """The shared expert as a layer of one expert, so that it is computed and simulated like any other."""
    first, second = shared.expert
    expert = first.float(), second.float()
    weights = _shared_weights(shared, hidden_states)
    call = Call(hidden_states, torch.zeros_like(weights, dtype=torch.long), weights)
    return Oracle(lambda _: expert, 1, shared.activation), call


def shared_output(shared: SharedExpert, hidden_states: Tensor) -> Tensor:
    oracle, call = shared_as_routed(shared, hidden_states)
    return oracle(call)[0]
