"""A server whose own steps can be traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from moecheck.config.recipe import MIN_TRACED_POSITIONS
from moecheck.config.target import Target
from moecheck.engines.auditing import TraceRequest
from moecheck.engines.server.agent.engine import AuditableServer
from moecheck.engines.traffic import TrafficFacts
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


class TraceableServer(AuditableServer):
    _traced_positions: int | None = None  # so many, by the last trace

    def add_tap(self) -> None:
        self._connection.agent_settings |= TAP_SETTING
        self._keeps_cut_weights = True

    def traffic_facts(self) -> TrafficFacts:
        """Only the tap tells vLLM's default for the requests in a step."""
        facts, ranks = super().traffic_facts(), self._ranks
        taps = [] if isinstance(ranks, Exception) else [rank.description.tap for rank in ranks.all]
        by_replica = {tap.replica: tap.max_requests for tap in taps if tap}
        return replace(facts, max_requests=sum(by_replica.values()) or facts.max_requests)

    def prepare_trace(self) -> None:
        if self._numbers and self._target.url:
            raise UsageError("A trace follows all layers of a running server. Drop --layers, or --url.")
        if not all(rank.description.tap for rank in self._reached_ranks().all):
            raise Unsupported("this server has no tap. To add it, start the server with MOECHECK_TAP=1 too")
        if self.context_length < MIN_TRACED_POSITIONS:
            raise Unsupported(
                f"the server's context is shorter than the {MIN_TRACED_POSITIONS} tokens that a trace needs"
            )
        self._traced_layers(rows=0)

    @contextmanager
    def traced(self, request: TraceRequest) -> Iterator["Tracer"]:
        from moecheck.engines.server.agent.memory import reporting_full_gpu

        with scratch_folder("taps") as folder, reporting_full_gpu():
            recording = self.record_taps(request, folder)
            self._traced_positions = int(recording.facts.position.max()) + 1
            yield self._tracer(recording, request.seed)

    def record_taps(self, request: TraceRequest, folder: Path) -> "Recording":
        from moecheck.engines.server.agent.tapping import Recorder, limits_of

        ranks, dialect = self._reached_ranks(), self._dialect
        limits = limits_of(ranks, dialect, min(request.max_position, self.context_length))
        traffic = Traffic(Windows(request.text, request.opening, request.seed), limits, request.logged)
        with self._naming_version(), self._connection.explaining(), progress("tapping the server's steps"):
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
        follower = partial(Follower, self._followed_model(), self._precision(layers), layers[0].spec.device)
        return Tracer(layers, recording, follower, seed)

    def _traced_layers(self, rows: int) -> list["TracedLayer"]:
        layers = [layer.for_trace() for layer in self._live_model(rows).layers.values()]
        if not all(layer.stored.router and layer.stored.block for layer in layers):
            raise Unsupported("the oracle does not know this model's whole MoE block, and so cannot judge its rows")
        return layers

    def _followed_model(self) -> Target:
        """The one that the server has loaded."""
        files, is_trusted = self._dialect.files, self._target.trust_remote_code
        assert files
        if self._cut_weights:
            return Target(model=str(self._cut_weights[0].parent), trust_remote_code=is_trusted, device="cpu")
        return Target(model=files.name, revision=files.revision, trust_remote_code=is_trusted, device="cpu")

    def _precision(self, layers: list["TracedLayer"]) -> "Precision":
        """A server that was not started here may have no log, so the agent is asked too."""
        from moecheck.engines.transformers.following.precision import Precision

        ran, description = self.ran(), self._reached_ranks().all[0].description
        assert description.tap
        at_load = ran.quant if ran.quantized_at_load else None
        if self._dialect.stored.quant == "none":
            at_load = at_load or next((facts.weights for facts in self._kernels().values() if facts.weights), None)
        kv_cache = ran.kv_cache or format_name(description.tap.kv_cache)
        # vLLM's kernel for a CPU truncates to fp8, which shrinks keys and values by 4%.
        return Precision(layers[0].spec.dtype, kv_cache, at_load, truncates_kv_cache=description.gpu is None)
