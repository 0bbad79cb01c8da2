"""What a server's steps did. Shapes, in the whole package: N tapped rows, M places in sequences, H hidden."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

NO_TOKEN = -1


@dataclass(frozen=True)
class RowFacts:
    """When each row was computed. All are [N]."""

    position: Tensor
    is_decode: Tensor
    is_cached: Tensor  # its request began with a cached prefix
    is_later_chunk: Tensor  # of a prefill that took several steps
    step: Tensor  # counted from the server's start
    step_tokens: Tensor
    step_requests: Tensor
    is_mixed: Tensor  # its step had prefill and decode
    graph_size: Tensor  # 0: its step was eager
    replica: Tensor

    def __len__(self) -> int:
        return len(self.position)


@dataclass(frozen=True)
class TappedSequence:
    """One request from its first token on, as far as every position has a row."""

    tokens: list[int]
    rows: list[int]
    cached: int = 0  # so many rows at its start are another request's, whose KV cache it used


@dataclass(frozen=True)
class Written:
    """The tokens of the replies, each with the row that led to it."""

    rows: Tensor  # [n]
    tokens: Tensor  # [n]
    top_ids: Tensor  # [n, k]
    top_logprobs: Tensor  # [n, k]


@dataclass(frozen=True)
class Tapped:
    """One site's rows, [N, H] in the server's dtype. The ranks' parts have been added."""

    is_present: Tensor  # [N]
    input: Tensor
    output: Tensor | None = None
    shared: Tensor | None = None  # the shared expert's, if the engine keeps it apart from `output`
    rank_errors: Tensor | None = None  # [N, ranks]: how far each rank's input is from the first one's


@dataclass(frozen=True)
class Recording:
    facts: RowFacts
    sequences: list[TappedSequence]
    written: Written
    read: Callable[[int], Tapped]  # by site
    graph_sizes: list[int]  # that the server has captured
    max_requests: int
    max_position: int  # that the traffic went to
    has_nan_reply: bool = False
    drafter: "Recording | None" = None  # a few rows of each step, with no tokens or positions

    @cached_property
    def tokens(self) -> Tensor:
        """[N], each row's."""
        tokens = torch.full((len(self.facts),), NO_TOKEN)
        for sequence in self.sequences:
            tokens[sequence.rows] = torch.tensor(sequence.tokens[: len(sequence.rows)], dtype=torch.long)
        return tokens
