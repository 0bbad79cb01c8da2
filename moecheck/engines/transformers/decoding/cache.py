"""A KV cache that holds a shared prefix once and is written in place, and the attention that reads it.

The model sees the new tokens of all rows as one flat sequence, so no padding reaches the experts. Only attention knows
which token belongs to which row. Shapes: T new tokens, R rows, Q the most new tokens of a row, H key heads, G query
heads for each, P the prefix's length, S the longest row's own length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[Tensor, Tensor]

# On a CPU, so few rows' scores stay in the processor's cache, and one long row makes only its neighbours read more.
ROWS_AT_ONCE = 32


class SlotCache:
    def __init__(self, slots: int, capacity: int, prefix: "SlotCache | None" = None) -> None:
        self.slots, self.capacity = slots, capacity
        self.prefix = prefix  # one full slot
        self.offset = prefix.capacity if prefix else 0
        self.layers: dict[int, Pair] = {}  # keys and values, [slots, H, capacity, D]

    @property
    def bytes_per_token(self) -> int:
        return sum(part.nbytes for pair in self.layers.values() for part in pair) // (self.slots * self.capacity)

    def of_layer(self, layer: int, key: Tensor, value: Tensor) -> Pair:
        if layer not in self.layers:
            keys, values = (
                new.new_zeros(self.slots, new.shape[1], self.capacity, new.shape[3]) for new in (key, value)
            )
            self.layers[layer] = keys, values
        return self.layers[layer]

    def move(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        if sources:
            tensors = [part for pair in self.layers.values() for part in pair]
            source, target = torch.tensor([sources, targets], device=tensors[0].device)
            for part in tensors:
                part[target, :, :length] = part[source, :, :length]


@dataclass
class Step:
    """One forward pass over neighbouring slots."""

    cache: SlotCache
    slots: slice
    width: int  # Q
    span: int  # S
    row: Tensor  # [T]
    column: Tensor  # [T], among the row's new tokens
    place: Tensor  # [T], in the row's cache
    parts: list["Step"] = field(default_factory=list)  # of its rows, if attention is to take them a few at a time
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, cache: SlotCache, first_slot: int, cached: list[int], counts: list[int], device: torch.device) -> Self:
        """Row r has `cached[r]` tokens in the cache and `counts[r]` new ones."""
        places = [(row, new, cached[row] + new) for row, count in enumerate(counts) for new in range(count)]
        span = max(done + count for done, count in zip(cached, counts, strict=True))
        slots = slice(first_slot, first_slot + len(counts))
        step = cls(cache, slots, max(counts), span, *torch.tensor(places, device=device).T.contiguous())
        size = ROWS_AT_ONCE if step.width == 1 else 1
        if device.type == "cpu" and len(counts) > size:
            step.parts = [
                cls.of(cache, first_slot + row, cached[row : row + size], counts[row : row + size], device)
                for row in range(0, len(counts), size)
            ]
        return step

    @classmethod
    def of_one_token_each(cls, cache: SlotCache, places: Tensor) -> Self:
        """No shape depends on the values in `places`, as a CUDA graph needs."""
        rows = torch.arange(len(places), device=places.device)
        return cls(cache, slice(len(places)), 1, cache.capacity, rows, torch.zeros_like(rows), places)

    @property
    def positions(self) -> Tensor:
        return self.place + self.cache.offset

    def hidden_keys(self, window: int | None) -> Tensor:
        """[T, 1, P + S]: true where a token may not look."""
        if window not in self._masks:
            distance = self.positions[:, None] - torch.arange(self.cache.offset + self.span, device=self.row.device)
            self._masks[window] = ((distance < 0) | (distance >= window) if window else distance < 0)[:, None]
        return self._masks[window]

    def times_own(self, flat: Tensor, matrices: Tensor) -> Tensor:
        """Each token's [G, X] by its own row's [X, Y]: [H, T, G, X] and [R, H, X, Y] -> [H, T, G, Y]."""
        if self.width == 1:
            return (flat.transpose(0, 1) @ matrices).transpose(0, 1)
        heads, _, group, inner = flat.shape
        padded = flat.new_zeros(len(matrices), heads, self.width, group, inner)
        padded[self.row, :, self.column] = flat.transpose(0, 1)
        product = (padded.flatten(2, 3) @ matrices).unflatten(2, (self.width, group))
        return product[self.row, :, self.column].transpose(0, 1)


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, T, D] in, [1, T, heads, D] out."""
    step: Step = options["moecheck_step"]
    whole = step.cache.of_layer(module.layer_idx, key, value)
    for stored, new in zip(whole, (key, value), strict=True):
        stored[step.slots][step.row, :, step.place] = new[0].transpose(0, 1)
    prefix = step.cache.prefix.layers[module.layer_idx] if step.cache.prefix else None
    is_plain = not options.get("sliding_window") and options.get("s_aux") is None and key.shape == value.shape
    if prefix and is_plain and step.width == 1 and query.is_cpu:
        return _decode_after_prefix(step, query * options["scaling"], whole, prefix), None
    parts = step.parts or [step]
    queries = zip(parts, query.split([len(part.row) for part in parts], dim=2), strict=True)
    return torch.cat([_attend_rows(part, rows, whole, prefix, options) for part, rows in queries], dim=1), None


def _decode_after_prefix(step: Step, query: Tensor, whole: Pair, prefix: Pair) -> Tensor:
    """One token a row, on a CPU.

    torch's fused kernel reads the prefix for all rows at once. The prefix then counts as one more key: its score is the
    kernel's log-sum-exp, and its value the kernel's output.
    """
    heads, tokens = whole[0].shape[1], query.shape[2]
    flat = query.reshape(1, heads, -1, query.shape[3])  # [1, H, G * T, D]
    output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(flat, *prefix, scale=1.0)
    by_row = [each[0].unflatten(1, (-1, tokens)).permute(2, 0, 1, 3) for each in (flat, output, log_sum[..., None])]
    parts, outputs = step.parts or [step], []
    pieces = (each.contiguous().split([len(part.row) for part in parts]) for each in by_row)  # [R, H, G, D or 1]
    for part, queries, prefix_value, prefix_score in zip(parts, *pieces, strict=True):
        keys, values = (each[part.slots] for each in whole)
        hidden = part.hidden_keys(None)[:, None, :, step.cache.offset :]
        scores = (keys[:, :, : part.span] @ queries.mT).mT.masked_fill_(hidden, -torch.inf)  # the faster order
        weights = torch.cat([scores, prefix_score], dim=-1).softmax(dim=-1).to(query.dtype)
        outputs.append(_weighted_values(weights[..., :-1], values) + weights[..., -1:] * prefix_value)
    return torch.cat(outputs).flatten(1, 2)[None]


def _weighted_values(weights: Tensor, values: Tensor) -> Tensor:
    """[R, H, G, S] by the first S of [R, H, capacity, D]. With so few queries, a matrix product is slower."""
    rows, heads, capacity, width = values.shape
    span = weights.shape[3]
    places = torch.arange(rows * heads).view(rows, heads, 1, 1) * capacity + torch.arange(span)
    bags, shares = (each.reshape(-1, span) for each in (places.expand_as(weights), weights))
    sums = F.embedding_bag(bags, values.view(-1, width), per_sample_weights=shares, mode="sum")
    return sums.view(rows, heads, -1, width)


def _attend_rows(step: Step, query: Tensor, whole: Pair, prefix: Pair | None, options: dict[str, Any]) -> Tensor:
    keys, values = (part[step.slots] for part in whole)
    window, sinks = options.get("sliding_window"), options.get("s_aux")
    if len(keys) == 1 and step.width > 1 and sinks is None and query.is_cpu:
        # A prompt has enough tokens for torch's fused kernel, which never stores the scores.
        seen = [part[:, :, : step.span] for part in (keys, values)]
        seen = [torch.cat(pair, dim=2) for pair in zip(prefix, seen, strict=True)] if prefix else seen
        mask = ~step.hidden_keys(window)[:, 0]
        output = F.scaled_dot_product_attention(
            query, seen[0], seen[1], mask, scale=options["scaling"], enable_gqa=True
        )
        return output.transpose(1, 2)

    heads, offset = keys.shape[1], step.cache.offset
    grouped = (query[0] * options["scaling"]).unflatten(0, (heads, -1)).transpose(1, 2).contiguous()  # [H, T, G, D]
    scores = step.times_own(grouped, keys[:, :, : step.span].mT)
    if prefix:
        scores = torch.cat([_times_shared(grouped, prefix[0][0].mT), scores], dim=-1)
    maskable = slice(0 if window else offset, None)  # without a window, every token sees the whole prefix
    scores[..., maskable].masked_fill_(step.hidden_keys(window)[..., maskable], -torch.inf)
    weights = _softmax(scores, sinks)
    output = step.times_own(weights[..., offset:], values[:, :, : step.span])
    if prefix:
        output = output + _times_shared(weights[..., :offset], prefix[1][0])
    return output.transpose(0, 1).flatten(1, 2)[None]


def _times_shared(flat: Tensor, matrices: Tensor) -> Tensor:
    """[H, T, G, X] and [H, X, Y] -> [H, T, G, Y]: the prefix is read once for all rows."""
    return (flat.flatten(1, 2) @ matrices).unflatten(1, flat.shape[1:3])


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(dim=-1)
    sink_scores = sinks.view(len(scores), 1, -1, 1).expand(*scores.shape[:3], 1).to(scores.dtype)
    return torch.cat([scores, sink_scores], dim=-1).softmax(dim=-1)[..., :-1]
