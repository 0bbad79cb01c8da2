"""The engine that the checks see when there are ranks. It holds no weights, and passes the work on."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any, cast

from moecheck.auditor.protocol import EngineLayer
from moecheck.auditor.report import Change
from moecheck.config.target import Target
from moecheck.engines.auditing import AuditRequest
from moecheck.engines.protocol import GenerateRequest, Generation, ScoreRequest, Scores, Speculated
from moecheck.engines.transformers.agent import Agent
from moecheck.engines.transformers.engine import LocalEngine
from moecheck.engines.transformers.ranks import torchrun, worker
from moecheck.engines.transformers.ranks.group import pickled, unpickle
from moecheck.engines.transformers.ranks.layout import rank_count, require_splittable, under_torchrun
from moecheck.engines.transformers.ranks.processes import Ranks
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import Crashed, Follower, Stopped, UsageError
from moecheck.progress import Advance, progress, say, unreported
from moecheck.store.ran import Ran
from moecheck.supervision.child import Child


def open_ranks(target: Target) -> "RanksProxy":
    if not under_torchrun():
        return RanksProxy(target, None)
    if os.environ["RANK"] != "0":
        _follow(target)
    ranks = Ranks(target)  # at once, since the others already wait for it
    try:
        return RanksProxy(target, ranks)
    except BaseException:
        ranks.close()
        raise


def _follow(target: Target) -> None:
    """Leaves with 0 whatever happens: rank 0 notices a loss, and torchrun would end it before it gave the verdict."""
    name = f"rank {os.environ['RANK']}"
    with closing(Child(partial(worker.main, target), fork=False, name=name)) as rank:
        try:
            error, _ = rank.receive(math.inf)
        except Stopped as death:
            error = death
        if isinstance(error, Crashed):
            torchrun.post_crash(error)
        if error:
            say(f"moecheck, {name}: {error}")
    raise Follower(0)


class RanksAgent:
    """Has each method of an Agent called on every rank, and gives the leader's answer. The auditor stays here."""

    def __init__(self, ranks: Callable[[], Ranks]) -> None:
        self._ranks = ranks

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: unpickle(self._ranks().ask("ask_agent", method, pickled(arguments)))

    def finish(self) -> None:
        if not self._ranks().failure:
            self._ranks().ask("ask_agent", "finish", pickled(()))


class RanksProxy(LocalEngine):
    def __init__(self, target: Target, started: Ranks | None) -> None:
        super().__init__(target, ModelSource(target))
        require_splittable(self.deployment)
        self._target, self._started, self._is_loaded = target, started, False
        self.agent = cast(Agent, RanksAgent(lambda: self._ranks))
        self._ran = super().ran().model_copy(update={"tp": target.tp, "ep": rank_count(target)})

    @property
    def _ranks(self) -> Ranks:
        self._started = self._started or Ranks(self._target)
        if not self._is_loaded:
            with progress(f"loading {self._target.model} on {rank_count(self._target)} ranks"):
                self._started.ask("load")
            self._is_loaded = True
        return self._started

    def score(self, batch: Sequence[ScoreRequest], top_k: int, trace: bool = False) -> list[Scores]:
        return self._ranks.ask("score", batch, top_k, trace)

    def decode_batch(self, batch: Sequence[GenerateRequest], top_k: int) -> list[Generation]:
        return self._ranks.ask("decode_batch", batch, top_k)

    def generate(
        self, requests: Sequence[GenerateRequest], advance: Advance = unreported
    ) -> Iterator[tuple[int, Generation]]:
        for index, generation in self._ranks.stream("generate", requests):
            advance(requests[index].max_tokens)
            yield index, generation

    def speculate(self, request: GenerateRequest) -> Speculated:
        return self._ranks.ask("speculate", request)

    @contextmanager
    def varied(self) -> Iterator[str]:
        with closing(self._ranks.stream("varied")) as context:
            yield next(context)

    @contextmanager
    def dithered(self, seed: int) -> Iterator[None]:
        with closing(self._ranks.stream("dithered", seed)) as context:
            yield next(context)

    def ran(self) -> Ran:
        """Once the ranks are gone, and a check has said so, what was last known."""
        if self._is_loaded and not self._ranks.failure:
            self._ran = self._ranks.ask("ran")
        return self._ran

    def close(self) -> None:
        if self._started:
            self._started.close()

    def audited_layers(self, request: AuditRequest) -> AbstractContextManager[Sequence[EngineLayer]]:  # type: ignore[override]
        if request.layers or request.expert_tp > 1:
            flag = "--layers" if request.layers else "--expert-tp"
            raise UsageError(
                f"{flag} audits in one process, so it would not test the ranks. Drop it, or --tp and --ep."
            )
        return super().audited_layers(request)

    def observe(self, batch: Sequence[ScoreRequest], top_k: int) -> None:
        self._ranks.ask("observe", batch, top_k)

    @contextmanager
    def changed(self, change: Change) -> Iterator[None]:
        with closing(self._ranks.stream("changed", change)) as context:
            yield next(context)

    def fault_is_dormant(self) -> bool:
        if not self._is_loaded:
            return super().fault_is_dormant()
        return not self._ranks.failure and self._ranks.ask("fault_is_dormant")
