"""Starting the ranks' processes, asking them things, and noticing at once when one is gone."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import torch

from moecheck.config.target import Target
from moecheck.engines.transformers.ranks.group import RENDEZVOUS, SharedKernelError
from moecheck.engines.transformers.ranks.layout import rank_count, under_torchrun
from moecheck.errors import NoVerdict

SECONDS_TO_LEAVE = 30


@dataclass(frozen=True)
class Command:
    method: str  # of the engine
    arguments: tuple
    stream: int | None  # if so, asks for that stream's next item
    ended: list[int]  # streams to close first


class Ranks:
    """Even rank 0 is a process of its own, so that its death too leaves someone to give the exit code."""

    def __init__(self, target: Target) -> None:
        self._stack = ExitStack()
        self._processes: dict[Connection, subprocess.Popen] = {}
        self._handles = count()
        self._ended: list[int] = []
        self.failure: Exception | None = None
        for settings in [{}] if under_torchrun() else self._settings(rank_count(target)):
            self._start(target, settings)
        self._leader = next(iter(self._processes))

    def ask(self, method: str, *arguments: Any, stream: int | None = None) -> Any:
        if self.failure:
            raise self.failure
        ended, self._ended = self._ended, []
        with suppress(OSError):  # a dead leader shows below
            self._leader.send(Command(method, arguments, stream, ended))
        ready = wait(list(self._processes))
        # A death comes first: the errors of the other ranks are its echo.
        answers = [self._receive(pipe) for pipe in self._processes if pipe in ready]
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        if fatal := [error for error in errors if not isinstance(error, SharedKernelError)]:
            self.failure = self.failure or fatal[0]
            self.close()
            raise self.failure
        if errors:
            raise errors[0]
        return answers[0]

    def stream(self, method: str, *arguments: Any) -> Generator:
        handle = next(self._handles)
        try:
            while item := self.ask(method, *arguments, stream=handle):
                yield item[0]
                arguments = ()
        finally:
            self._ended.append(handle)

    def close(self) -> None:
        if under_torchrun() and not self.failure:  # the other ranks are torchrun's, and are told to leave
            with suppress(OSError):
                self._leader.send(None)
                wait([self._leader], SECONDS_TO_LEAVE)
        self.failure = self.failure or NoVerdict("The ranks have been stopped.")
        self._stack.close()

    def _settings(self, size: int) -> list[dict[str, str]]:
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="moecheck-ranks-")))
        common = {
            RENDEZVOUS: (folder / "rendezvous").as_uri(),
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        }
        return [common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(size)]

    def _start(self, target: Target, settings: dict[str, str]) -> None:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "moecheck.engines.transformers.ranks.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for this process, which then ends them
            )
        self._stack.enter_context(ours)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._processes[ours] = process
        ours.send(target)

    def _receive(self, pipe: Connection) -> Any:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            rank, code = list(self._processes).index(pipe), self._processes[pipe].wait()
            how = f"signal {-code}: {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            self.failure = NoVerdict(f"Rank {rank} died ({how}). Look above for its output, and at the free memory.")
            return self.failure
