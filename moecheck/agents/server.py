"""The agent's socket, for any engine: a thread that answers on it, between the engine's steps.

The socket lies in the folder that this package was copied to, which only its owner may enter.
"""

import functools
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from . import faults
from .model import Model
from .relay import Relay
from .session import Engine, Session, describe_error
from .wire import Channel, listen

FOLDER = Path(__file__).parents[1]
STATUS_FILE = "status"  # empty once the agent has loaded, or else why it has not


@contextmanager
def loading() -> Iterator[None]:
    """An agent that cannot load says why, and leaves the server as it is."""
    try:
        yield
    except Exception as error:
        (FOLDER / STATUS_FILE).write_text(describe_error(error), encoding="utf-8")


def start(find_model: Callable[[Any], Model]) -> "AgentServer":
    """Inside `loading`. `find_model` is given the worker of the first step."""
    status = FOLDER.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError("its folder is not private to the server's user")
    (FOLDER / STATUS_FILE).write_bytes(b"")
    return AgentServer(find_model)


def wrap(owner: type, method: str, around: Callable[..., Any]) -> None:
    """`around` is given the method as it was, and then its arguments."""
    run = getattr(owner, method)

    @functools.wraps(run)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return around(run, *arguments, **named)

    setattr(owner, method, wrapped)


def call_after(owner: type, method: str, then: Callable[[Any], None]) -> None:
    """`then` is given the instance, and is a part of loading the agent."""

    def extended(run: Callable[..., Any], instance: Any, *arguments: Any, **named: Any) -> Any:
        result = run(instance, *arguments, **named)
        with loading():
            then(instance)
        return result

    wrap(owner, method, extended)


class AgentServer:
    """Opens at the first step, when the model is loaded. It serves one run at a time."""

    def __init__(self, find_model: Callable[[Any], Model]) -> None:
        self._find_model, self._worker = find_model, None
        self._engine = Engine(lambda: self._find_model(self._worker))
        self.step_lock = self._engine.step_lock

    def guard_step(self, owner: type, method: str) -> None:
        """For an engine that does all its work in this method."""

        def guarded(run: Callable[..., Any], worker: Any, *arguments: Any, **named: Any) -> Any:
            with self.step(worker):
                return run(worker, *arguments, **named)

        wrap(owner, method, guarded)

    @contextmanager
    def step(self, worker: Any, is_dummy: bool = False) -> Iterator[None]:
        """Around each forward pass. A dummy one has no request's rows, and only joins the other ranks' step."""
        with self.step_lock.working():
            self.open(worker)
            self.step_lock.steps += 1
            self._engine.is_in_dummy_step = is_dummy
            faults.clear(self._engine.cleared_before_steps)
            yield

    def open(self, worker: Any) -> None:
        if self._worker is not None:
            return
        self._worker = worker
        with loading():
            path = FOLDER / f"{uuid.uuid4().hex[:8]}.sock"
            listener = listen(path)
            threading.Thread(target=self._serve, args=(listener, Relay(path)), daemon=True).start()

    def _serve(self, listener: socket.socket, relay: Relay) -> None:
        while True:
            channel, session = Channel(listener.accept()[0]), Session(self._engine, relay)
            with suppress(Exception):  # whatever ends a session, the server goes on as it was
                while True:
                    channel.send(*session.answer(*channel.receive(session.device)))
            with suppress(Exception):
                session.end()
            channel.close()
