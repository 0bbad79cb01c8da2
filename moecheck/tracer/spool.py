"""From the taps' messages to a Recording. The rows go to disk as they come, one file for each site and part."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moecheck.tracer.recording import RowFacts, Tapped, TappedSequence, Written

MAX_DISTANCE_OF_COPIES = 0.01  # between two ranks' rows. Their parts of a sum have little in common

StepKey = tuple[int, int]  # a replica, and the step's number there


@dataclass(frozen=True)
class StepSummary:
    requests: Sequence[tuple[str, int]]  # the tapped ones, each with its number of rows
    tokens: list[int]
    positions: list[int]
    row_counts: Sequence[int]  # of all the step's requests
    graph_size: int

    @property
    def is_mixed(self) -> bool:
        return min(self.row_counts) == 1 < max(self.row_counts)


@dataclass
class Request:
    prompt: list[int]
    cache_key: str  # requests share cached prefixes only with those of the same key
    reply: list[int] | None = None  # None: the server could not send it
    top_ids: np.ndarray | None = None
    top_logprobs: np.ndarray | None = None
    # From the steps.
    rows: dict[int, int] = field(default_factory=dict)  # by position
    fed: dict[int, int] = field(default_factory=dict)  # the token at each of those
    first_position: int | None = None
    replica: int = 0

    def token_at(self, position: int) -> int | None:
        if position < len(self.prompt):
            return self.prompt[position]
        reply, index = self.reply or [], position - len(self.prompt)
        return reply[index] if index < len(reply) else None


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.requests: dict[str, Request] = {}
        self.last_positions: dict[str, int] = {}  # by request
        self.decoded_rows: Counter[int] = Counter()  # by the number of requests in their step
        self._spans: dict[StepKey, range] = {}
        self._row_count = 0
        self._summaries: dict[StepKey, StepSummary] = {}
        self._layouts: dict[tuple[int, str], tuple[torch.dtype, int]] = {}  # by site and part
        self._present: dict[int, list[range]] = defaultdict(list)

    def add_rows(self, step: StepKey, site: int, by_rank: Sequence[Mapping[str, Tensor]], needs: str) -> None:
        """`needs` is the part without which the site's rows are of no use."""
        names = set.intersection(*(set(parts) for parts in by_rank))
        if not {"input", needs} <= names:
            return
        inputs = [parts["input"] for parts in by_rank]
        joined = {name: _whole([parts[name] for parts in by_rank]) for name in names - {"input"}}
        joined["input"] = inputs[0]
        if len(inputs) > 1:
            joined["rank_errors"] = torch.stack([_distances(copy, inputs[0]) for copy in inputs], dim=1)
        span = self._span(step, len(inputs[0]))
        for name, rows in joined.items():
            self._write(site, name, span.start, rows)
        self._present[site].append(span)

    def add_summary(self, step: StepKey, summary: StepSummary) -> None:
        self._summaries[step] = summary
        self._span(step, len(summary.tokens))
        for (name, count), end in zip(summary.requests, _ends(summary), strict=True):
            self.last_positions[name] = summary.positions[end - 1]
            if summary.positions[end - count] >= len(self.requests[name].prompt) and not summary.is_mixed:
                self.decoded_rows[len(summary.row_counts)] += count

    def read(self, site: int) -> Tapped:
        is_present = torch.zeros(self._row_count, dtype=torch.bool)
        for span in self._present[site]:
            is_present[span.start : span.stop] = True
        parts = {name: self._read(site, name) for of_site, name in self._layouts if of_site == site}
        return Tapped(is_present, **{"input": torch.zeros(self._row_count, 0)} | parts)

    def assemble(self) -> tuple[RowFacts, list[TappedSequence], Written]:
        """Once all replies are in."""
        columns = {name: torch.zeros(self._row_count, dtype=torch.long) for name in RowFacts.__dataclass_fields__}
        for step in sorted(self._summaries):
            self._assemble_step(step, columns)
        facts = RowFacts(**{name: part.bool() if name.startswith("is_") else part for name, part in columns.items()})
        return facts, self._sequences(), self._written()

    def _assemble_step(self, step: StepKey, columns: dict[str, Tensor]) -> None:
        summary, span = self._summaries[step], self._spans[step]
        of_step: dict[str, Tensor | int] = {
            "replica": step[0],
            "step": step[1],
            "step_tokens": sum(summary.row_counts),
            "step_requests": len(summary.row_counts),
            "is_mixed": summary.is_mixed,
            "graph_size": summary.graph_size,
            "position": torch.tensor(summary.positions),
        }
        for name, value in of_step.items():
            columns[name][span.start : span.stop] = value
        for (name, count), end in zip(summary.requests, _ends(summary), strict=True):
            request, start = self.requests[name], end - count
            first = summary.positions[start]
            if request.first_position is None:
                request.first_position, request.replica = first, step[0]
            own = slice(span.start + start, span.start + end)
            columns["is_decode"][own] = first >= len(request.prompt)
            columns["is_cached"][own] = request.first_position > 0
            columns["is_later_chunk"][own] = request.first_position < first < len(request.prompt)
            _note_rows(request, summary.positions[start:end], summary.tokens[start:end], own.start)

    def _sequences(self) -> list[TappedSequence]:
        found: list[tuple[Request, TappedSequence]] = []
        for request in self.requests.values():
            if (cached := request.first_position) is None or cached not in request.rows:
                continue
            if (rows := _cached_rows(request, cached, found)) is None:
                continue
            tokens = request.prompt[:cached]
            while len(rows) in request.rows:
                tokens.append(request.fed[len(rows)])
                rows.append(request.rows[len(rows)])
            found.append((request, TappedSequence(tokens, rows, cached)))
        return [sequence for _, sequence in found]

    def _written(self) -> Written:
        rows, tokens, top_ids, top_logprobs = [], [], [], []
        for request in self.requests.values():
            if request.reply is None or request.top_ids is None or request.top_logprobs is None:
                continue
            for index, token in enumerate(request.reply):
                if (row := request.rows.get(len(request.prompt) - 1 + index)) is not None:
                    rows.append(row)
                    tokens.append(token)
                    top_ids.append(request.top_ids[index])
                    top_logprobs.append(request.top_logprobs[index])
        ids = (torch.tensor(np.array(part), dtype=torch.long) for part in (rows, tokens, top_ids))
        return Written(*ids, top_logprobs=torch.tensor(np.array(top_logprobs)))  # type: ignore[misc]

    def _span(self, step: StepKey, count: int) -> range:
        if step not in self._spans:
            self._spans[step] = range(self._row_count, self._row_count + count)
            self._row_count += count
        return self._spans[step]

    def _write(self, site: int, part: str, start: int, rows: Tensor) -> None:
        path = self._path(site, part)
        dtype, width = self._layouts.setdefault((site, part), (rows.dtype, rows.shape[1]))
        path.touch()
        with path.open("r+b") as file:
            file.seek(start * width * dtype.itemsize)
            file.write(rows.to(dtype).contiguous().view(torch.uint8).numpy().data)

    def _read(self, site: int, part: str) -> Tensor:
        dtype, width = self._layouts[site, part]
        rows = torch.zeros(self._row_count, width, dtype=dtype)
        with self._path(site, part).open("rb") as file:
            file.readinto(rows.view(torch.uint8).numpy().data)
        return rows

    def _path(self, site: int, part: str) -> Path:
        return self._folder / f"site{site}.{part}"


def _ends(summary: StepSummary) -> list[int]:
    return list(accumulate(count for _, count in summary.requests))


def _note_rows(request: Request, positions: list[int], tokens: list[int], first_row: int) -> None:
    """Up to the first draft that was not accepted. A later step's row takes the place of an earlier one."""
    last = -1
    for row, (position, token) in enumerate(zip(positions, tokens, strict=True), start=first_row):
        is_unknown = request.reply is None and position >= len(request.prompt)
        if position <= last or not (is_unknown or token == request.token_at(position)):
            return
        request.rows[position], request.fed[position], last = row, token, position


def _cached_rows(request: Request, count: int, earlier: list[tuple[Request, TappedSequence]]) -> list[int] | None:
    """Those of the first request that computed its prefix. None: that one was not tapped."""
    if not count:
        return []
    for other, sequence in earlier:
        shares_cache = (other.cache_key, other.replica) == (request.cache_key, request.replica)
        if shares_cache and sequence.tokens[:count] == request.prompt[:count]:
            return sequence.rows[:count]
    return None


def _whole(by_rank: list[Tensor]) -> Tensor:
    """Engines differ in where they reduce, even from step to step. Equal rows have been reduced."""
    first, *others = by_rank
    if all(_distances(other, first).median() < MAX_DISTANCE_OF_COPIES for other in others):
        return first
    return sum((other.float() for other in others), first.float()).to(first.dtype)


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    distances = (rows.float() - others.float()).norm(dim=1) / others.float().norm(dim=1).clamp(min=1e-30)
    return distances.nan_to_num(nan=torch.inf, posinf=torch.inf)
