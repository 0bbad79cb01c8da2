"""The sockets of all of one server's ranks: asking them together, and pausing them."""

import math
import selectors
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from moecheck.agent_client.description import Description, LayerFacts
from moecheck.agents.wire import PROTOCOL, Channel, Tensors, connect
from moecheck.auditor.report import short_ranges
from moecheck.errors import AgentError, NoVerdict

CPU = torch.device("cpu")
SECONDS_AFTER_AN_ERROR = 30
NO_TENSORS: Tensors = {}

Reply = tuple[dict[str, Any], Tensors]


class Refusal(AgentError):
    """An agent's answer to an operation that failed."""

    def __init__(self, message: str, kind: str = "agent") -> None:
        super().__init__(message)
        self.kind = kind


class Lost(AgentError):
    """A rank has closed its socket, as when it dies."""


class Incomplete(AgentError):
    """Not every rank answers."""


@dataclass(frozen=True, eq=False)
class Rank:
    channel: Channel
    description: Description
    number: int = 0  # counted through all replicas
    replica: int = 0

    def facts(self, layer: int) -> LayerFacts | None:
        return next((facts for facts in self.description.layers if facts.number == layer), None)


class Ranks:
    def __init__(self, sockets: Sequence[Path], timeout: float, on_loss: Callable[[], None] = lambda: None) -> None:
        """Sockets that no one answers on are left from an earlier server. `on_loss` may raise why a rank has gone."""
        self._timeout, self._on_loss = timeout, on_loss
        self._is_closed = False
        self._steps: int | None = None  # while they are paused
        self._channels = [Channel(connection) for path in sockets if (connection := connect(path, timeout))]
        try:
            replies = self._exchange(dict.fromkeys(self._channels, NO_TENSORS), {"operation": "describe"}, CPU)
            answers = _without_errors(dict(enumerate(map(replies.get, self._channels))))
            self.all = _numbered(self._channels, [_described(fields) for fields, _ in answers])
        except BaseException:
            self.close()
            raise

    def of_layer(self, number: int) -> list[Rank]:
        return [rank for rank in self.all if rank.facts(number)]

    def ask(self, ranks: Sequence[Rank], operation: str, tensors: Tensors = NO_TENSORS, **fields: Any) -> list[Reply]:
        return self.ask_each(dict.fromkeys(ranks, tensors), operation, CPU, fields)

    def ask_each(
        self, tensors: Mapping[Rank, Tensors], operation: str, device: torch.device, fields: Mapping[str, Any]
    ) -> list[Reply]:
        by_channel = {rank.channel: own for rank, own in tensors.items()}
        replies = self._exchange(by_channel, {"operation": operation, **fields}, device)
        return _without_errors({rank.number: replies.get(rank.channel) for rank in tensors})

    @contextmanager
    def paused(self) -> Iterator[int]:
        """Yields the count of the steps of all replicas."""
        if self._steps is not None:
            yield self._steps
            return
        try:
            self._steps = self._pause()
            yield self._steps
        finally:
            self._steps = None
            with suppress(NoVerdict):  # an agent resumes by itself when its socket closes
                self.ask(self.all, "resume")

    def steps(self) -> int:
        with self.paused() as count:
            return count

    @contextmanager
    def dithered(self, seed: int) -> Iterator[None]:
        try:
            self._dither(seed)
            yield
        except BaseException:
            with suppress(NoVerdict):  # a server that has crashed cannot answer, and the crash is what counts
                self._dither(None)
            raise
        self._dither(None)

    def stop_tapping(self) -> None:
        with suppress(NoVerdict):  # an agent stops by itself when its socket closes
            self.ask(self.all, "tap", pattern=None)

    def close(self) -> None:
        self._is_closed = True
        for channel in self._channels:
            channel.close()

    def _pause(self) -> int:
        """A replica's ranks must stop after the same step, or they would wait for each other."""
        deadline = time.monotonic() + self._timeout
        behind: list[Rank] = []
        while time.monotonic() < deadline:
            self.ask(behind, "pause", one_more=True)
            steps = {
                rank: reply["steps"] for rank, (reply, _) in zip(self.all, self.ask(self.all, "pause"), strict=True)
            }
            if not (behind := _behind(steps)) and None not in steps.values():
                return sum({rank.replica: count for rank, count in steps.items()}.values())
        raise NoVerdict(f"The server's ranks did not pause within {self._timeout:g} s. Audit it when it is idle.")

    def _dither(self, seed: int | None) -> None:
        with self.paused():
            self.ask(self.all, "dither", seed=seed)

    def _exchange(
        self, tensors: Mapping[Channel, Tensors], fields: dict[str, Any], device: torch.device
    ) -> dict[Channel, Reply]:
        """All are asked before any is heard, since a call may reduce over them."""
        replies: dict[Channel, Reply] = {}
        try:
            for channel, own in tensors.items():
                channel.send(fields, own)
            self._hear(list(tensors), device, replies)
        except TimeoutError as error:
            way_out = "If it is only slow, raise target.server.request_timeout."
            raise NoVerdict(f"The server's agent did not answer within {self._timeout:g} s. {way_out}") from error
        except (EOFError, OSError) as error:
            if not self._is_closed:
                self._on_loss()
            raise Lost("a rank has gone") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise AgentError("its reply is not in the protocol's form") from error
        finally:
            if len(replies) < len(tensors):  # a reply that is left unread would be taken for the next one
                self.close()
        return replies

    def _hear(self, channels: Sequence[Channel], device: torch.device, replies: dict[Channel, Reply]) -> None:
        """Once one rank has failed, the others may wait for it for ever, and so get only a short time."""
        with selectors.DefaultSelector() as waiting:
            for channel in channels:
                waiting.register(channel.socket, selectors.EVENT_READ, channel)
            while waiting.get_map():
                has_failed = any("error" in fields for fields, _ in replies.values())
                if ready := waiting.select(min(self._timeout, SECONDS_AFTER_AN_ERROR if has_failed else math.inf)):
                    for key, _ in ready:
                        replies[key.data] = key.data.receive(device)
                        waiting.unregister(key.fileobj)
                elif has_failed:
                    return
                else:
                    raise TimeoutError


def _without_errors(replies: Mapping[int, Reply | None]) -> list[Reply]:
    """By rank. None: it has not answered."""
    answered = {rank: reply for rank, reply in replies.items() if reply}
    if not (errors := {rank: fields for rank, (fields, _) in answered.items() if "error" in fields}):
        return list(answered.values())
    first = next(iter(errors.values()))
    message, kind = str(first["error"]), str(first.get("kind"))
    if kind == "engine" and len(errors) < len(replies):
        message += f" on rank {short_ranges(errors)}"
    if kind == "engine" and len(answered) < len(replies):
        raise Refusal(f"{message}, and left the other ranks waiting", kind="stranded")
    raise Refusal(message, kind)


def by_data_rank(ranks: Sequence[Rank]) -> list[list[Rank]]:
    """The ranks of one group have the same rows, and each group has requests of its own."""
    groups: dict[tuple[int, int], list[Rank]] = defaultdict(list)
    for rank in ranks:
        groups[rank.replica, rank.description.data_rank].append(rank)
    return list(groups.values())


def unnumbered(tensors: Tensors) -> dict[int, Tensors]:
    """From those named 0.input, 0.output, 1.input and so on."""
    parts: dict[int, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        index, _, name = key.partition(".")
        parts[int(index)][name] = tensor
    return parts


def _behind(steps: Mapping[Rank, int | None]) -> list[Rank]:
    """Those that have stopped, while another of their replica has gone on, or is waiting for them in a step."""
    behind = []
    for rank, count in steps.items():
        others = [their_count for other, their_count in steps.items() if other.replica == rank.replica]
        if count is not None and any(other is None or other > count for other in others):
            behind.append(rank)
    return behind


def _numbered(channels: Sequence[Channel], descriptions: Sequence[Description]) -> list[Rank]:
    replicas: dict[tuple[int, str], list[tuple[Channel, Description]]] = defaultdict(list)
    for channel, description in sorted(zip(channels, descriptions, strict=True), key=lambda pair: pair[1].rank):
        replicas[description.replica, description.replica_id].append((channel, description))
    ranks: list[Rank] = []
    for replica, (_, members) in enumerate(sorted(replicas.items())):
        first = members[0][1]
        if len(members) != first.ranks:
            raise Incomplete(f"only {len(members)} of its {first.ranks} ranks answer")
        if len(replicas) < first.replicas:
            raise Incomplete(f"only {len(replicas)} of its {first.replicas} replicas answer")
        ranks += [Rank(*member, number, replica) for number, member in enumerate(members, start=len(ranks))]
    return ranks


def _described(fields: dict[str, Any]) -> Description:
    if fields.get("protocol") != PROTOCOL:
        raise AgentError(
            f"it speaks protocol {fields.get('protocol')}, and moecheck {PROTOCOL}: start the server again"
        )
    try:
        return Description.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise AgentError(f"its {'.'.join(map(str, problem['loc']))} is wrong: {problem['msg']}") from error
