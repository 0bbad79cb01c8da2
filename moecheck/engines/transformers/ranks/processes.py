"""Starting the ranks' processes, asking them things, and noticing at once when one is gone."""

from collections.abc import Generator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from typing import Any

import torch

from moecheck.config.target import Target
from moecheck.engines.transformers.ranks import torchrun, worker
from moecheck.engines.transformers.ranks.group import RENDEZVOUS, LostRank, SharedKernelError
from moecheck.engines.transformers.ranks.layout import rank_count, under_torchrun
from moecheck.errors import Crashed, NoVerdict, Stopped
from moecheck.store.loaded_code import note_out_of_sight
from moecheck.supervision import calls
from moecheck.supervision.child import SECONDS_BETWEEN_LOOKS, Child
from moecheck.supervision.scratch import scratch_folder

SECONDS_TO_LEAVE = 30
SECONDS_TO_DIE = 2  # a rank that exits closes its sockets before it is gone


class Ranks:
    """Even rank 0 is a process of its own, so that its death too leaves someone to give the exit code."""

    def __init__(self, target: Target) -> None:
        self._stack = ExitStack()
        self._ranks: list[Child] = []
        self._calls: list[calls.Call] = []
        self._handles = count()
        self._ended: list[int] = []
        self.failure: Exception | None = None
        for settings in [{}] if under_torchrun() else self._settings(rank_count(target)):
            rank = Child(partial(worker.main, target), fork=False, env=settings, name=f"rank {len(self._ranks)}")
            self._stack.callback(rank.close)
            self._stack.callback(rank.family.kill)
            self._ranks.append(rank)
        self._leader = self._ranks[0].pipe

    def ask(self, method: str, *arguments: Any, stream: int | None = None) -> Any:
        if self.failure:
            raise self.failure
        ended, self._ended = self._ended, []
        with suppress(OSError):  # a dead leader shows below
            self._leader.send(worker.Command(method, arguments, stream, ended))
        answers: list[Any] = []
        while not answers:
            answers = self._answers(SECONDS_BETWEEN_LOOKS)
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        if fatal := [error for error in errors if not isinstance(error, SharedKernelError)]:
            self.failure = self._first_cause(fatal)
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
        folder = self._stack.enter_context(scratch_folder("ranks"))
        common = {
            RENDEZVOUS: (folder / "rendezvous").as_uri(),
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        }
        return [common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(size)]

    def _answers(self, seconds: float) -> list[Any]:
        """With a death as an error."""
        ready = wait([rank.pipe for rank in self._ranks], seconds)
        self._relay_calls()
        answers = []
        for rank in self._ranks:
            if rank.pipe in ready or (not ready and rank.family.has_exited()):
                try:
                    answer, loaded = rank.receive(seconds)
                except Stopped as death:
                    answer, loaded = death, set()
                answers.append(answer)
                note_out_of_sight(loaded)
        return answers

    def _relay_calls(self) -> None:
        """To this process's own supervisor, whose time-out then covers the ranks."""
        before, self._calls = self._calls, [rank.calls.read() for rank in self._ranks]
        call = next((call for call in self._calls if call.state == calls.RUNNING), self._calls[0])
        if self._calls != before and call.state != calls.NOT_YET:
            calls.own_record().write(call.state, call.layer, call.tokens)

    def _first_cause(self, errors: list[Exception]) -> Exception:
        """A death comes first: the errors of the other ranks are its echo."""
        if all(isinstance(error, LostRank) for error in errors):
            if under_torchrun():
                return torchrun.posted_crash() or errors[0]
            errors = errors + [answer for answer in self._answers(SECONDS_TO_DIE) if isinstance(answer, Stopped)]
        deaths = [error for error in errors if isinstance(error, Stopped)]
        # A rank may abort on losing another, so a kill from outside outranks a crash.
        return min(deaths, key=lambda death: isinstance(death, Crashed), default=errors[0])
