"""The tap: copies of the rows that enter and leave each MoE block, in the engine's own steps.

While a graph is captured, the copies go to buffers that were made before, so each replay fills them again. An eager
step copies its rows as it goes. Only the rows of the trace's own requests ever leave the engine.
"""

import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from .wire import Tensors

VARIABLE = "MOECHECK_TAP"
HEAD = -1  # the site after the final norm. Any other site is a MoE layer's number
MAX_BYTES_WAITING = 2**28  # past this, the engine waits until moecheck has taken them
MAX_BYTES_ON_DEVICE = 2**24  # a move to the host waits for the device, so the rows of several sites go together

Result = TypeVar("Result")
Message = tuple[dict[str, Any], Tensors]


@dataclass(frozen=True)
class Batch:
    """What one step runs. The tensors may go on with padding."""

    requests: Sequence[tuple[str, int]]  # each one's id and number of rows, in the rows' order
    tokens: Tensor
    positions: Tensor
    is_indivisible: bool = False  # any row may be any request's, so none is kept unless all are selected

    @staticmethod
    def of_drafter(requests: Sequence[str], device: torch.device) -> "Batch":
        """A drafter's passes differ in their rows, but each has as many as there are requests, before any padding."""
        unknown = torch.zeros(len(requests), dtype=torch.long, device=device)
        return Batch([(name, 1) for name in requests], unknown, unknown, is_indivisible=True)


@dataclass(frozen=True)
class TapFacts:
    graph_sizes: list[int]  # that were captured with the tap in them, in tokens
    max_requests: int  # in one step
    kv_cache: str | None  # its format, if the server was given one


def is_asked_for() -> bool:
    return os.environ.get(VARIABLE) == "1"


class Tap:
    def __init__(
        self, sites: Sequence[int], parts: Collection[str], blank_row: Tensor, max_graph_size: int, facts: TapFacts
    ) -> None:
        """Before any capture. `sites` are those inside the model's forward pass, in its order."""
        self.facts, self._width = facts, len(blank_row)
        self._buffers = {
            site: {part: blank_row.new_zeros(max_graph_size, self._width) for part in parts} for site in sites
        }
        self._first_site = sites[0] if sites else None
        self._replayed_size = blank_row.new_zeros(1, dtype=torch.int32)  # each graph writes its own here
        self._captured_parts: dict[tuple[int, int], set[str]] = {}  # by site and size
        self._selection: Selection | None = None
        self._step: Step | None = None
        self._steps = 0

    def select(self, pattern: str | None, edge: int | None) -> None:
        """Tap the requests whose ids match, or none. Of one's rows in a step, `edge` keeps so many at each end."""
        before = self._selection
        if pattern is not None:
            self._selection = Selection(re.compile(pattern), edge, before.outbox if before else Outbox())
        elif before:
            self._selection = None
            before.outbox.close()

    def take(self) -> list[Message]:
        return self._selection.outbox.take() if self._selection else []

    @contextmanager
    def step(self, read_batch: Callable[[], Batch]) -> Iterator[None]:
        """Around each step that has rows. `read_batch` is called once the engine has laid them out."""
        self._steps += 1
        if (selection := self._selection) is None:
            yield
            return
        self._replayed_size.zero_()
        self._step = step = Step(self._steps, selection, read_batch, self._width)
        try:
            yield
        finally:
            self._step = None
        with step.reporting_errors():
            self._finish(step)

    def around(
        self, site: int, rows: Tensor, run: Callable[[], Result], outputs: Callable[[Result], Tensors]
    ) -> Result:
        """Runs a block on its rows. The input is copied first, since the block may overwrite it."""
        if torch.compiler.is_compiling():
            return run()
        if is_capturing(rows):
            parts = self._to_buffers(site, {"input": rows})
            result = run()
            self._note_capture(site, len(rows), parts | self._to_buffers(site, outputs(result)))
            return result
        if (step := self._step) is None or site in step.sites_sent:
            return run()
        copies = step.copy({"input": rows})
        result = run()
        step.send(site, copies | step.copy(outputs(result)))
        return result

    def after(self, site: int, rows: Tensor) -> None:
        """For rows that the step has left in sight."""
        if step := self._step:
            step.send(site, step.copy({"input": rows}))

    def _to_buffers(self, site: int, tensors: Tensors) -> set[str]:
        copied = set()
        for part, rows in tensors.items():
            buffer = self._buffers[site].get(part)
            if buffer is not None and _has_rows(rows, 1, self._width) and len(rows) <= len(buffer):
                buffer[: len(rows)].copy_(rows[:, : self._width])
                copied.add(part)
        return copied

    def _note_capture(self, site: int, size: int, parts: set[str]) -> None:
        # Two graphs may have one size. A part that either lacks could be left from another step.
        self._captured_parts[site, size] = parts & self._captured_parts.get((site, size), parts)
        if site == self._first_site:
            self._replayed_size.fill_(size)
            self.facts.graph_sizes[:] = sorted({*self.facts.graph_sizes, size})

    def _finish(self, step: "Step") -> None:
        if not step.kept.rows:
            return
        size = int(self._replayed_size)
        for site, buffers in self._buffers.items():
            if site not in step.sites_sent and (parts := self._captured_parts.get((site, size))):
                step.send(site, step.copy({part: buffers[part][:size] for part in parts}))
        step.send_summary(size)


def is_capturing(rows: Tensor) -> bool:
    is_stream_capturing = getattr(torch.get_device_module(rows.device), "is_current_stream_capturing", bool)
    return is_stream_capturing()


@dataclass(frozen=True)
class Selection:
    pattern: re.Pattern[str]
    edge: int | None
    outbox: "Outbox"


@dataclass
class Kept:
    """The selected rows of a step."""

    rows: list[int] = field(default_factory=list)
    requests: list[tuple[str, int]] = field(default_factory=list)  # what matched of each id, and its share of `rows`


class Step:
    def __init__(self, number: int, selection: Selection, read_batch: Callable[[], Batch], width: int) -> None:
        self._number, self._selection, self._read_batch, self._width = number, selection, read_batch, width
        self.sites_sent: set[int] = set()
        self._on_device: list[Message] = []

    @cached_property
    def batch(self) -> Batch:
        return self._read_batch()

    @cached_property
    def token_count(self) -> int:
        return sum(count for _, count in self.batch.requests)

    @cached_property
    def kept(self) -> Kept:
        kept, start, edge = Kept(), 0, self._selection.edge
        for request, count in self.batch.requests:
            rows = list(range(start, start + count))
            start += count
            if not (match := self._selection.pattern.search(request)):
                continue
            if edge and count > 2 * edge:
                rows = rows[:edge] + rows[-edge:]
            kept.rows += rows
            kept.requests.append((match[0], len(rows)))
        if self.batch.is_indivisible and len(kept.requests) < len(self.batch.requests):
            return Kept()
        return kept

    @cached_property
    def _kept_rows(self) -> Tensor:
        return torch.tensor(self.kept.rows, device=self.batch.positions.device)

    def copy(self, tensors: Tensors) -> Tensors:
        """Without those that hold only some of the step's rows, as when it is run in two halves."""
        with self.reporting_errors():
            whole = {part: rows for part, rows in tensors.items() if _has_rows(rows, self.token_count, self._width)}
            return {part: rows[self._kept_rows, : self._width] for part, rows in whole.items() if self.kept.rows}
        return {}

    def send(self, site: int, copies: Tensors) -> None:
        self.sites_sent.add(site)
        if copies:
            self._on_device.append(({"step": self._number, "site": site}, copies))
        if sum(rows.nbytes for _, parts in self._on_device for rows in parts.values()) > MAX_BYTES_ON_DEVICE:
            with self.reporting_errors():
                self._move_to_host()

    def send_summary(self, graph_size: int) -> None:
        fields = {"step": self._number, "requests": self.kept.requests, "graph_size": graph_size}
        fields["row_counts"] = [count for _, count in self.batch.requests]
        tensors = {"tokens": self.batch.tokens, "positions": self.batch.positions}
        self._on_device.append((fields, {name: part[self._kept_rows].long() for name, part in tensors.items()}))
        self._move_to_host()

    def _move_to_host(self) -> None:
        messages, self._on_device = self._on_device, []
        for fields, tensors in messages:
            self._selection.outbox.put(fields, {name: tensor.cpu() for name, tensor in tensors.items()})

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """A tap that fails must not take the server with it."""
        try:
            yield
        except Exception as error:
            self._selection.outbox.put({"step": self._number, "problem": f"{type(error).__name__}: {error}"}, {})


class Outbox:
    """Between the engine's thread and the agent's."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: list[Message] = []
        self._bytes, self._is_closed = 0, False

    def put(self, fields: dict[str, Any], tensors: Tensors) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._bytes < MAX_BYTES_WAITING or self._is_closed)
            if not self._is_closed:
                self._messages.append((fields, tensors))
                self._bytes += sum(tensor.nbytes for tensor in tensors.values())

    def take(self) -> list[Message]:
        with self._changed:
            messages, self._messages, self._bytes = self._messages, [], 0
            self._changed.notify_all()
        return messages

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


def _has_rows(rows: object, count: int, width: int) -> bool:
    return isinstance(rows, Tensor) and rows.ndim == 2 and len(rows) >= count and rows.shape[1] >= width
