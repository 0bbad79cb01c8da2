"""A server whose own steps can be traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from moecheck.config.recipe import MIN_TRACED_POSITIONS
from moecheck.config.target import Target
from moecheck.engines.auditing import TraceRequest
from moecheck.engines.server.agent.agent import Agent
from moecheck.engines.server.connection import Connection
from moecheck.engines.server.engine import ServerEngine
from moecheck.errors import NoVerdict, Unsupported, UsageError, describe
from moecheck.formats.names import format_name
from moecheck.progress import progress
from moecheck.supervision.scratch import scratch_folder
from moecheck.tracer.traffic import Traffic, Windows

if TYPE_CHECKING:  # these import torch
    from moecheck.engines.transformers.following.precision import Precision
    from moecheck.tracer.protocol import TracedLayer
    from moecheck.tracer.recording import Recording
    from moecheck.tracer.trace import Tracer

TAP_SETTING = {"MOECHECK_TAP": "1"}


class Tracing:
    def __init__(self, target: Target, engine: ServerEngine, connection: Connection, agent: Agent) -> None:
        self._target, self._engine, self._connection, self._agent = target, engine, connection, agent
        self.positions: int | None = None  # that the last trace reached

    def add_tap(self) -> None:
        self._connection.agent_settings |= TAP_SETTING
        self._agent.checkpoint.keeps_cut_weights = True

    def max_requests(self) -> int:
        """In a step, of all data ranks together. Only the tap tells vLLM's default."""
        if not self._agent.is_reached:
            return 0
        from moecheck.agent_client.transport import by_data_rank

        taps = [group[-1].description.tap for group in by_data_rank(self._agent.ranks.all)]
        return sum(tap.max_requests for tap in taps if tap)

    def prepare(self) -> None:
        if self._agent.checkpoint.numbers and self._target.url:
            raise UsageError("A trace follows all layers of a running server. Drop --layers, or --url.")
        descriptions = [rank.description for rank in self._agent.ranks.all]
        if reason := descriptions[0].untraceable:
            raise Unsupported(f"this server {reason}")
        if not all(description.tap for description in descriptions):
            raise Unsupported("this server has no tap. To add it, start the server with MOECHECK_TAP=1 too")
        if self._engine.context_length < MIN_TRACED_POSITIONS:
            raise Unsupported(
                f"the server's context is shorter than the {MIN_TRACED_POSITIONS} tokens that a trace needs"
            )
        self._traced_layers(rows=0)

    @contextmanager
    def traced(self, request: TraceRequest) -> Iterator["Tracer"]:
        from moecheck.agent_client.memory import reporting_full_gpu

        with scratch_folder("taps") as folder, reporting_full_gpu():
            recording = self.record_taps(request, folder)
            self.positions = int(recording.facts.position.max()) + 1
            yield self._tracer(recording, request.seed)

    def record_taps(self, request: TraceRequest, folder: Path) -> "Recording":
        from moecheck.engines.server.agent.tapping import Recorder, limits_of

        ranks, dialect = self._agent.ranks, self._connection.dialect
        limits = limits_of(ranks, dialect, min(request.max_position, self._engine.context_length))
        traffic = Traffic(Windows(request.text, request.opening, request.seed), limits, request.logged)
        with self._agent.naming_version(), self._connection.explaining(), progress("tapping the server's steps"):
            try:
                return Recorder(ranks, dialect, folder).record(traffic, limits)
            except OSError as error:
                raise NoVerdict(
                    f"Cannot keep the tapped rows ({describe(error)}). Set TMPDIR to a larger disk."
                ) from error

    def _tracer(self, recording: "Recording", seed: int) -> "Tracer":
        from moecheck.engines.transformers.following.follower import Follower
        from moecheck.tracer.trace import Tracer

        layers = self._traced_layers(len(recording.facts))
        follower = partial(Follower, self._agent.checkpoint.as_target(), self._precision(layers), layers[0].spec.device)
        return Tracer(layers, recording, follower, seed)

    def _traced_layers(self, rows: int) -> list["TracedLayer"]:
        layers = [layer.for_trace() for layer in self._agent.live_model(rows).layers.values()]
        if not all(layer.stored.router and layer.stored.block for layer in layers):
            raise Unsupported("the oracle does not know this model's whole MoE block, and so cannot judge its rows")
        if any(layer.stored.block and layer.stored.block.has_transforms for layer in layers):
            raise Unsupported("this model's router sees other rows than its experts, so no such model can be traced")
        return layers

    def _precision(self, layers: list["TracedLayer"]) -> "Precision":
        """A server that was not started here may have no log, so the agent is asked too."""
        from moecheck.engines.transformers.following.precision import Precision

        ran, description = self._engine.ran(), self._agent.ranks.all[0].description
        assert description.tap
        at_load = ran.quant if ran.quantized_at_load else None
        if self._connection.dialect.stored.quant == "none":
            at_load = at_load or next((facts.weights for facts in self._agent.layers().values() if facts.weights), None)
        kv_cache = ran.kv_cache or format_name(description.tap.kv_cache)
        # vLLM's kernel for a CPU truncates to fp8, which shrinks keys and values by 4%.
        return Precision(layers[0].spec.dtype, kv_cache, at_load, truncates_kv_cache=description.gpu is None)
