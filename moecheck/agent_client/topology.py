"""One call on all ranks that hold a layer: which rows each gets, and how their replies make whole copies again.

Every data rank gets every row, each in another order, so that each rank's copy can be judged by itself. Where data
ranks exchange rows, the call is made again in each of `SPLITS`.
"""

import random
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from moecheck.agent_client.description import LayerFacts
from moecheck.agent_client.transport import Rank, Ranks, by_data_rank
from moecheck.agents.wire import Tensors
from moecheck.auditor.protocol import PADDING_ID

Group = list[Rank]  # those of one data rank, which have the same rows
Join = Callable[[list[Tensors], int], list[Tensors]]  # from a group's replies and its count of rows, to each one's copy


def uneven_shares(rows: Tensor, groups: int) -> list[Tensor]:
    """The same for each call of one size, so that a call can be repeated."""
    cuts = random.Random(len(rows)).sample(range(1, len(rows)), min(groups, len(rows)) - 1)
    shares = list(rows.tensor_split(sorted(cuts)))
    return [rows[:0]] * (groups - len(shares)) + shares


def one_busy_rank(rows: Tensor, groups: int) -> list[Tensor]:
    return [rows if group == (len(rows) - 1) % groups else rows[:0] for group in range(groups)]


SPLITS = {"when data ranks have uneven rows": uneven_shares, "when other data ranks are idle": one_busy_rank}


class Topology:
    def __init__(self, transport: Ranks, facts: LayerFacts, device: torch.device) -> None:
        self._transport, self._facts, self._device = transport, facts, device
        self.ranks = transport.of_layer(facts.number)
        self.groups = by_data_rank(self.ranks)
        self._replicas = [list(groups) for _, groups in groupby(self.groups, lambda group: group[0].replica)]

    @property
    def copies(self) -> tuple[int | str, ...]:
        """What `in_every_way` gives, in order: each rank's, and then each split's."""
        splits = [name for groups in self._replicas if len(groups) > 1 for name in SPLITS]
        return (*(rank.number for group in self.groups for rank in group), *splits)

    def on_every_rank(self, operation: str, call: Tensors, join: Join, **fields: Any) -> list[Tensors]:
        rows, copies = _rows(call), []
        for groups in self._replicas:
            shares = [rows.roll(number) for number in range(len(groups))]
            for number, of_group in enumerate(self._scatter(groups, shares, operation, call, join, fields)):
                copies += [_rolled(copy, -number) for copy in of_group]
        return copies

    def in_every_way(self, operation: str, call: Tensors, join: Join, **fields: Any) -> list[Tensors]:
        copies = self.on_every_rank(operation, call, join, **fields)
        for groups in (groups for groups in self._replicas if len(groups) > 1):
            for split in SPLITS.values():
                shares = split(_rows(call), len(groups))
                by_group = self._scatter(groups, shares, operation, call, join, fields)
                parts = [of_group[0] for of_group, share in zip(by_group, shares, strict=True) if len(share)]
                copies.append({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        return copies

    def profile(self, hidden_states: Tensor) -> dict[Rank, list[str]]:
        """The names of the device's kernels, by rank."""
        names: dict[Rank, list[str]] = {}
        for groups in self._replicas:
            ranks = [rank for group in groups for rank in group]
            fields = {"layer": self._facts.number, "row_counts": [len(hidden_states)] * len(groups)}
            calls = {rank: {"hidden_states": hidden_states} for rank in ranks}
            replies = self._transport.ask_each(calls, "profile", self._device, fields)
            names |= {rank: list(map(str, reply["kernels"])) for rank, (reply, _) in zip(ranks, replies, strict=True)}
        return names

    def _scatter(
        self, groups: list[Group], shares: list[Tensor], operation: str, call: Tensors, join: Join, fields: dict
    ) -> list[list[Tensors]]:
        calls = [self._share_of(call, share) for share in shares] if len(groups) > 1 else [call]
        row_counts = [len(own["hidden_states"]) for own in calls]
        by_rank = {rank: own for group, own in zip(groups, calls, strict=True) for rank in group}
        fields = {"layer": self._facts.number, "row_counts": row_counts, **fields}
        replies = iter(self._transport.ask_each(by_rank, operation, self._device, fields))
        return [join([next(replies)[1] for _ in group], count) for group, count in zip(groups, row_counts, strict=True)]

    def _share_of(self, call: Tensors, rows: Tensor) -> Tensors:
        """An idle rank still takes part, with one dummy row."""
        if len(rows):
            return {name: tensor[rows] for name, tensor in call.items()}
        dummy = {name: tensor[:1] for name, tensor in call.items()}
        if self._facts.marks_padding and "topk_ids" in dummy:
            dummy["topk_ids"] = torch.full_like(dummy["topk_ids"], PADDING_ID)
        return dummy


def joined_chunks(replies: list[Tensors], tokens: int) -> list[Tensors]:
    """Under sequence parallelism each rank routes one chunk of the rows."""
    joined = {name: torch.cat([reply[name] for reply in replies])[:tokens] for name in replies[0]}
    return [joined] * len(replies)


def _rows(call: Tensors) -> Tensor:
    return torch.arange(len(call["hidden_states"]))


def _rolled(copy: Tensors, shift: int) -> Tensors:
    return {name: tensor.roll(shift, dims=0) for name, tensor in copy.items()} if shift else copy
