"""Continuous batching: a shared prefix is computed once, and a finished row's slot goes to the next request."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from moecheck.engines.protocol import GenerateRequest, Generation, Tokens
from moecheck.engines.transformers.decoding.cache import SlotCache, Step, attend
from moecheck.engines.transformers.decoding.dense import linears_for_onednn, through_onednn
from moecheck.engines.transformers.decoding.graphs import GraphedSteps
from moecheck.engines.transformers.decoding.state import DecodeState, likeliest_tokens
from moecheck.engines.transformers.scoring import logits_at
from moecheck.progress import Advance

# Attention must be the only place where tokens meet: no convolution, recurrence or token shift. The tests hold each of
# these against `generate`; any other architecture is decoded plainly.
PACKABLE = ("deepseek_v3", "glm4_moe", "gpt_oss", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")

# By the kind of device. Past these sizes a step gains little speed and its memory keeps growing.
MAX_SLOTS = {"cpu": 256, "accelerator": 512}
PREFILL_TOKENS = {"cpu": 2048, "accelerator": 8192}
# A GPU's matrix kernels are several times slower on lengths that are no multiple of this.
ALIGNMENT = {"cpu": 1, "accelerator": 8}
SHARE_OF_FREE_MEMORY = {"cpu": 0.7, "accelerator": 0.6}
REFILL_PARTS = 8  # waiting requests are let in once one slot in so many is free
ATTENTION = "moecheck_packed"


@dataclass
class Row:
    index: int
    reply: DecodeState


class PackedDecoder:
    def __init__(
        self,
        model: Any,
        requests: Sequence[GenerateRequest],
        start: Callable[[GenerateRequest], DecodeState],
        room: int,
        graphs: bool,
    ) -> None:
        """`room` is the free memory in bytes, which all ranks must agree on."""
        AttentionInterface.register(ATTENTION, attend)
        self._model, self._start = model, start
        self._dense = linears_for_onednn(model)
        self._device_kind = "cpu" if model.device.type == "cpu" else "accelerator"
        self._budget = PREFILL_TOKENS[self._device_kind]
        self._rows: list[Row] = []  # row i is in slot i
        self._cache = self._build_cache(requests, room)
        self._waiting = _in_order_of_admission(requests, self._cache.slots - self._cache.slots // REFILL_PARTS)
        self._graphs = GraphedSteps(partial(_logits, model), self._cache, model.device) if graphs else None

    def run(self, advance: Advance) -> Iterator[tuple[int, Generation]]:
        while self._waiting or self._rows:
            # A prefill pass reads all the weights too, so wait until it is worth one, or takes all that are left.
            enough = min(len(self._waiting), max(1, self._cache.slots // REFILL_PARTS))
            if self._waiting and self._cache.slots - len(self._rows) >= enough:
                self._admit()
            else:
                self._decode()
                advance(len(self._rows))
            for row in self._retire():
                advance(row.reply.request.max_tokens - len(row.reply.tokens) + 1)  # its first came from the prefill
                yield row.index, row.reply.generation()

    def _build_cache(self, requests: Sequence[GenerateRequest], room: int) -> SlotCache:
        shared = list(commonprefix([request.prompt[:-1] for request in requests]))
        alignment = ALIGNMENT[self._device_kind]
        shared = shared[: len(shared) - len(shared) % alignment]
        # With nothing shared, one token still shows how large the cache is for each.
        filled = SlotCache(1, len(shared) or 1)
        self._prefill_alone(filled, 0, shared or requests[0].prompt[:1])
        capacity = max(len(request.prompt) + request.max_tokens for request in requests) - len(shared)
        capacity += -capacity % alignment
        fit = int(room * SHARE_OF_FREE_MEMORY[self._device_kind]) // (capacity * filled.bytes_per_token)
        slots = max(1, min(fit, len(requests), MAX_SLOTS[self._device_kind]))
        return SlotCache(slots, capacity, filled if shared else None)

    def _admit(self) -> None:
        first = len(self._rows)
        prompts: list[Tokens] = []
        while self._waiting and len(self._rows) < self._cache.slots:
            index, request = self._waiting[0]
            prompt = request.prompt[self._cache.offset :]
            if prompts and sum(map(len, prompts)) + len(prompt) > self._budget:
                break
            self._waiting.popleft()
            self._rows.append(Row(index, self._start(request)))
            prompts.append(prompt)
        if len(prompts) == 1:
            logits = self._prefill_alone(self._cache, first, prompts[0])
        else:
            logits = self._forward(self._cache, first, [0] * len(prompts), prompts)
        _advance(self._rows[first:], logits)

    def _prefill_alone(self, cache: SlotCache, slot: int, tokens: Tokens) -> Tensor:
        for start in range(0, len(tokens), self._budget):
            logits = self._forward(cache, slot, [start], [tokens[start : start + self._budget]])
        return logits

    def _decode(self) -> None:
        tokens, cached = [row.reply.tokens[-1] for row in self._rows], [self._cached(row) for row in self._rows]
        logits = self._graphs.step(tokens, cached) if self._graphs else None
        if logits is None:
            logits = self._forward(self._cache, 0, cached, [[token] for token in tokens])
        _advance(self._rows, logits)

    def _cached(self, row: Row) -> int:
        """The tokens in its slot: all after the shared prefix but the newest."""
        return len(row.reply.request.prompt) - self._cache.offset + len(row.reply.tokens) - 1

    def _retire(self) -> list[Row]:
        """Rows from the end fill the gaps, so that the live slots stay side by side."""
        finished = [row for row in self._rows if row.reply.finish]
        live = len(self._rows) - len(finished)
        gaps = [slot for slot in range(live) if self._rows[slot].reply.finish]
        movers = [slot for slot in range(live, len(self._rows)) if not self._rows[slot].reply.finish]
        self._cache.move(movers, gaps, max((self._cached(self._rows[slot]) for slot in movers), default=0))
        for gap, mover in zip(gaps, movers, strict=True):
            self._rows[gap] = self._rows[mover]
        del self._rows[live:]
        return finished

    def _forward(self, cache: SlotCache, first_slot: int, cached: list[int], inputs: list[Tokens]) -> Tensor:
        """The logits after each row's last input."""
        device, counts = self._model.device, [len(tokens) for tokens in inputs]
        ids = torch.tensor([token for tokens in inputs for token in tokens], device=device)
        last_of_each = torch.tensor(counts, device=device).cumsum(0) - 1
        with through_onednn(self._dense):
            return _logits(self._model, ids, Step.of(cache, first_slot, cached, counts, device), last_of_each)


def _in_order_of_admission(requests: Sequence[GenerateRequest], together: int) -> deque[tuple[int, GenerateRequest]]:
    """Those that start together go longest first, since a row is read to the length of its longest neighbour."""
    numbered = list(enumerate(requests))
    return deque(sorted(numbered[:together], key=lambda each: -len(each[1].prompt)) + numbered[together:])


def _advance(rows: Sequence[Row], logits: Tensor) -> None:
    for row, row_logits, top in zip(rows, logits, likeliest_tokens(logits), strict=True):
        row.reply.advance(row_logits, *top)


@torch.no_grad()
def _logits(model: Any, ids: Tensor, step: Step, wanted: Tensor | None = None) -> Tensor:
    wanted = torch.arange(len(ids), device=ids.device) if wanted is None else wanted
    usual, model.config._attn_implementation = model.config._attn_implementation, ATTENTION
    try:
        return logits_at(model, wanted, input_ids=ids[None], position_ids=step.positions[None], moecheck_step=step)
    finally:
        model.config._attn_implementation = usual
