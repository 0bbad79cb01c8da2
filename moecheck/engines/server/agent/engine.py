"""A server with an agent in its workers. Each of the optional protocols is handed on to the part that does it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from moecheck.agent_client.description import LayerFacts
from moecheck.auditor.report import Change
from moecheck.config.target import Target
from moecheck.engines.auditing import AuditRequest, TraceRequest
from moecheck.engines.protocol import ScoreRequest
from moecheck.engines.server.agent import balancing
from moecheck.engines.server.agent.agent import Agent
from moecheck.engines.server.agent.injection import Injector
from moecheck.engines.server.agent.sightings import Sightings
from moecheck.engines.server.agent.tracing import Tracing
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.engine import ServerEngine
from moecheck.engines.traffic import TrafficFacts
from moecheck.errors import NonFiniteReply, UsageError
from moecheck.store.ran import Ran

if TYPE_CHECKING:  # these import torch, which a server without an agent does not need
    from moecheck.auditor.protocol import EngineLayer
    from moecheck.tracer.trace import Tracer

# A server replays a captured graph for a smaller prefill, and then no one sees its rows.
REAL_TOKENS = 1031


class ServerWithAgent(ServerEngine):
    def __init__(self, target: Target, kind: type[Dialect]) -> None:
        super().__init__(target, kind)
        assert kind.plugin
        self._lifetime = ExitStack()
        self.agent = Agent(target, kind.plugin, self._connection, self._lifetime)
        self.tracing = Tracing(target, self, self._connection, self.agent)
        self._sightings = Sightings(target, self.agent, self._connection.redactor)
        self._injector = Injector(target, self, self.agent, self.tracing, self._unchanged_layers)

    def ran(self) -> Ran:
        self._injector.inject()
        ran = self._sightings.added_to(super().ran())
        return self._injector.noted_in(self.agent.checkpoint.noted_in(ran))

    def traffic_facts(self) -> TrafficFacts:
        facts = super().traffic_facts()
        return replace(facts, max_requests=self.tracing.max_requests() or facts.max_requests)

    def close(self) -> None:
        with self._lifetime:
            self._injector.close()
            super().close()

    def layer_to_seed(self) -> int:
        return self.agent.checkpoint.layer_to_seed()

    def keep_only(self, layers: Sequence[int]) -> None:
        self.agent.checkpoint.keep_only(layers)

    def prepare_audit(self) -> None:
        self.agent.model  # noqa: B018

    @contextmanager
    def audited_layers(self, request: AuditRequest) -> Iterator[Sequence["EngineLayer"]]:
        with self._injector.audited_layers(request) as layers:
            yield layers
        # Afterwards, so that a kernel which kills its worker is the audit's to name. A profiler may slow a server down.
        if not self._target.url:
            self._sightings.profile()

    def balances_load(self) -> bool:
        return balancing.interval(self.agent) is not None

    def rebalance(self) -> str | None:
        if self._target.url:
            return "moecheck sends no traffic for one to a server that it did not start"
        with self.agent.naming_version():
            return balancing.rebalance(self, self.agent)

    def can_dither(self) -> bool:
        """Never in a server that moecheck did not start, since others may be using it."""
        if self._target.url or not self.agent.is_reached:
            return False
        return all(rank.description.can_dither for rank in self.agent.ranks.all)

    @contextmanager
    def dithered(self, seed: int) -> Iterator[None]:
        with self.agent.naming_version(), self.own_prefix_cache(), self.agent.ranks.dithered(seed):
            yield

    def add_tap(self) -> None:
        self.tracing.add_tap()

    def prepare_trace(self) -> None:
        self.tracing.prepare()

    def traced(self, request: TraceRequest) -> AbstractContextManager["Tracer"]:
        return self.tracing.traced(request)

    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        return self._injector.changes(rare_layer, rare_expert)

    def changed(self, change: Change) -> AbstractContextManager[None]:
        return self._injector.changed(change)

    def fault_is_dormant(self) -> bool:
        return self._injector.fault_is_dormant()

    def _kernels(self) -> list[tuple[int, LayerFacts]]:
        return self.agent.layers_on_ranks()

    @contextmanager
    def _unchanged_layers(self, request: AuditRequest) -> Iterator[Sequence["EngineLayer"]]:
        if request.expert_tp > 1:
            raise UsageError("Cutting the experts is for the transformers engine. A server has real shards: use --tp.")
        tokens = [token for batch in request.batches for probe in batch for token in probe.tokens]
        forward = partial(self._run_text, tokens[: min(REAL_TOKENS, self.context_length)]) if tokens else None
        with self.agent.naming_version(), self.agent.model.audited(request.layers, forward) as layers:
            yield layers

    def _run_text(self, tokens: list[int]) -> None:
        try:
            self.score([ScoreRequest(tokens)], top_k=1)
        except NonFiniteReply:  # the audit will say where it begins
            return
