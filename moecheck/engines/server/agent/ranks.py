"""The agents of all of one server's ranks, asked as one."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from moecheck.agents.wire import PROTOCOL, Channel, Tensors
from moecheck.engines.server.agent.description import Description
from moecheck.errors import AgentError, NoVerdict

CPU = torch.device("cpu")
SECONDS_BETWEEN_PAUSES = 0.02

Reply = tuple[dict[str, Any], Tensors]


class Refusal(AgentError):
    """An agent's answer to an operation that failed."""

    def __init__(self, message: str, kind: str = "agent") -> None:
        super().__init__(message)
        self.kind = kind


class Lost(AgentError):
    """A rank has closed its socket, as when it dies."""


@dataclass(frozen=True)
class Rank:
    channel: Channel
    description: Description


class Ranks:
    def __init__(self, sockets: Sequence[Path], timeout: float, on_loss: Callable[[], None] = lambda: None) -> None:
        """Sockets that no one answers on are left from an earlier server. `on_loss` may raise why a rank has gone."""
        self._timeout, self._on_loss = timeout, on_loss
        self._is_closed = False
        self._steps: int | None = None  # while they are paused
        self._channels = [channel for path in sockets if (channel := _connect(path, timeout))]
        try:
            replies = self._exchange(self._channels, {"operation": "describe"}, {}, CPU)
            self.all = [
                Rank(channel, _described(fields)) for channel, (fields, _) in zip(self._channels, replies, strict=True)
            ]
            if self.all and len(self.all) != self.all[0].description.ranks:
                raise AgentError(
                    f"only {len(self.all)} of its {self.all[0].description.ranks} ranks answer on this machine"
                )
        except BaseException:
            self.close()
            raise

    @property
    def uncallable(self) -> str | None:
        """Why they cannot be paused together, and their layers called."""
        return next((rank.description.uncallable for rank in self.all), None)

    def of_layer(self, number: int) -> list[Rank]:
        return [rank for rank in self.all if any(layer.number == number for layer in rank.description.layers)]

    def ask(
        self,
        ranks: Sequence[Rank],
        operation: str,
        tensors: Tensors | None = None,
        device: torch.device = CPU,
        **fields: Any,
    ) -> list[Reply]:
        channels = [rank.channel for rank in ranks]
        return self._exchange(channels, {"operation": operation, **fields}, tensors or {}, device)

    @contextmanager
    def paused(self) -> Iterator[int]:
        """Yields the count of the engine's steps. Ranks that stopped at different ones would wait for each other."""
        if self._steps is not None:
            yield self._steps
            return
        deadline = time.monotonic() + self._timeout
        while len(steps := {fields["steps"] for fields, _ in self.ask(self.all, "pause")}) > 1 or None in steps:
            self.ask(self.all, "resume")
            if time.monotonic() > deadline:
                raise NoVerdict(
                    f"The server's ranks did not pause within {self._timeout:g} s. Audit it when it is idle."
                )
            time.sleep(SECONDS_BETWEEN_PAUSES)
        self._steps = paused_at = steps.pop()
        try:
            yield paused_at
        finally:
            self._steps = None
            with suppress(NoVerdict):  # an agent resumes by itself when its socket closes
                self.ask(self.all, "resume")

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

    def _dither(self, seed: int | None) -> None:
        with self.paused():
            self.ask(self.all, "dither", seed=seed)

    def _exchange(
        self, channels: Sequence[Channel], fields: dict[str, Any], tensors: Tensors, device: torch.device
    ) -> list[Reply]:
        """All are asked before any is heard, since a call may reduce over them."""
        replies = None
        try:
            for channel in channels:
                channel.send(fields, tensors)
            replies = [channel.receive(device) for channel in channels]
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
            if replies is None:  # a reply that is left unread would be taken for the next one
                self.close()
        for answer, _ in replies:
            if "error" in answer:
                raise Refusal(str(answer["error"]), str(answer.get("kind")))
        return replies


def _connect(path: Path, timeout: float) -> Channel | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        connection.connect(str(path))
    except OSError:
        connection.close()
        return None
    return Channel(connection)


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
