"""The calls that the audit makes: real rows, with routing and sizes that real text seldom brings."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moecheck.engines.transformers.audit.oracle import Oracle

TOKEN_COUNTS = [*range(1, 17), *(2**power + step for power in range(5, 10) for step in (-1, 0, 1))]
ROWS_FOR_EACH_EXPERT = 4
CROWD = 300
# The largest pre-activation: past any clamp in use, and large enough that gate * up overflows fp16.
PAST_CLAMP, PAST_FLOAT16 = 40.0, 4000.0


@dataclass(frozen=True)
class Call:
    hidden: Tensor  # [T, H]
    index: Tensor  # [T, K]
    weights: Tensor  # [T, K]
    expected: Tensor  # [T, H], fp32
    size: Tensor  # [T]
    occasion: str = ""  # in words, if it is anything but ordinary

    @classmethod
    def of(cls, oracle: Oracle, hidden: Tensor, index: Tensor, weights: Tensor, occasion: str = "") -> Self:
        return cls(hidden, index, weights, *oracle(hidden, index, weights), occasion)

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden, self.index, self.weights

    @property
    def lead_experts(self) -> Tensor:
        """[T], each row's most heavily weighted expert."""
        return self.index.gather(1, self.weights.abs().argmax(dim=1, keepdim=True))[:, 0]

    @property
    def is_isolated(self) -> bool:
        return bool(((self.weights != 0).sum(dim=1) == 1).all())

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, rows: Tensor) -> "Call":
        """Rows are independent, so any choice of them is a new call that costs no oracle time."""
        hidden, index, weights = (part[rows] for part in self.inputs)
        return Call(hidden, index, weights, self.expected[rows], self.size[rows], self.occasion)


class CallMaker:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def seeded(self, oracle: Oracle, count: int) -> Call:
        """Rows of unit variance, as after a norm layer, for when no model is there to give real ones."""
        layer = oracle.layer
        like = layer.experts.down_proj
        hidden = torch.randn(count, layer.hidden_size, generator=self._generator)
        logits, index = torch.randn(count, layer.expert_count, generator=self._generator).topk(layer.top_k)
        return Call.of(oracle, hidden.to(like), index.to(like.device), logits.softmax(dim=1).to(like))

    def draw(self, pool: Call, count: int) -> Call:
        order = torch.randperm(len(pool), generator=self._generator)
        return pool[order[torch.arange(count) % len(pool)].to(pool.hidden.device)]

    def isolated(self, oracle: Oracle, pool: Call) -> Call:
        """Each row weights one expert alone, so its error is that expert's and not one part in K of it."""
        experts, slots = oracle.layer.expert_count, pool.index.shape[1]
        count = experts * ROWS_FOR_EACH_EXPERT
        row = torch.arange(count)
        # An expert's rows lie far apart and use different slots, which tells its faults from those of a place.
        slot = (row + row // experts) % slots
        index = (row[:, None] + torch.arange(slots) - slot[:, None]) % experts
        weights = torch.zeros(count, slots)
        weights[row, slot] = 0.3 + 0.5 * torch.rand(count, generator=self._generator)
        return Call.of(oracle, self.draw(pool, count).hidden, index.to(pool.index), weights.to(pool.weights))

    def crowded(self, oracle: Oracle, pool: Call, count: int = CROWD) -> Call:
        """Every row goes to the same experts, and the others get none."""
        hidden, index, weights = self.draw(pool, count).inputs
        return Call.of(oracle, hidden, index[:1].repeat(count, 1), weights, f"when one expert has {count} rows")

    def large(self, oracle: Oracle, pool: Call, peak: float) -> Call:
        if oracle.limit is not None and (oracle.packed or oracle.activations):
            peak = PAST_CLAMP  # far past it, the rounding of a sum is wider than the clamp, and decides the output
        hidden, index, weights = self.draw(pool, 4).inputs
        index = index[:1].repeat(len(index), 1)
        peaks = oracle.first_projection(int(index[0, 0]), hidden.float()).abs().amax(dim=1, keepdim=True)
        scaled = (hidden.float() * peak / peaks.clamp(min=1e-6)).to(hidden.dtype)
        return Call.of(oracle, scaled, index, weights, "on large inputs")
