"""The transformers engine: one model, loaded once, for every check."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from moecheck.config.recipe import AuditSettings
from moecheck.config.target import Target
from moecheck.engines.auditing import AuditReport, Change
from moecheck.engines.protocol import Engine, GenerateRequest, Generation, ScoreRequest, Scores
from moecheck.engines.speculating import Speculated
from moecheck.engines.transformers import backends, evidence, validation
from moecheck.engines.transformers.audit.running import AuditRun
from moecheck.engines.transformers.decoding.continuous import PACKABLE, PackedDecoder
from moecheck.engines.transformers.decoding.plain import decode_plainly
from moecheck.engines.transformers.decoding.speculative import Drafter
from moecheck.engines.transformers.decoding.state import DecodeState
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.faults.changes import list_changes, making
from moecheck.engines.transformers.faults.injection import Injection
from moecheck.engines.transformers.memory import reporting_out_of_memory
from moecheck.engines.transformers.preloading import preload
from moecheck.engines.transformers.scoring import score_batch
from moecheck.engines.transformers.source import ModelSource
from moecheck.engines.transformers.tokenizer import LocalTokenizer
from moecheck.engines.transformers.variation import Variation
from moecheck.errors import UsageError
from moecheck.progress import Advance, unreported

__all__ = ["LocalEngine", "open_engine", "preload"]

PLAIN_BATCH_SIZE = 8


def open_engine(target: Target) -> Engine:
    from moecheck.engines.transformers.ranks.proxy import open_ranks  # it builds on the engine below

    validation.refuse_server_settings(target)
    return open_ranks(target) or LocalEngine(target, ModelSource(target))


class LocalEngine:
    deployment_class = Deployment

    def __init__(self, target: Target, source: ModelSource) -> None:
        self._source = source
        self.deployment = deployment = self.deployment_class(target, source)
        self._injection = Injection(target.inject, deployment) if target.inject else None
        if self._injection:
            deployment.tamper = partial(self._injection.applied, undo=False)
        self._drafter = Drafter(deployment) if target.speculative else None
        self._variation = Variation(deployment)
        self._audited_scores: dict[tuple, list[Scores]] = {}

    @property
    def tokenizer(self) -> LocalTokenizer:
        return self._source.tokenizer

    @property
    def context_length(self) -> int:
        return getattr(self._source.config.get_text_config(), "max_position_embeddings", None) or 2**20

    @property
    def model(self) -> Any:
        return self.deployment.model

    @property
    def speculates(self) -> bool:
        return self._drafter is not None

    def score(self, batch: Sequence[ScoreRequest], top_k: int, trace: bool = False) -> list[Scores]:
        if trace and (scores := self._audited_scores.pop(_key(batch, top_k), None)):
            return scores
        model, traced = self.model, self.deployment.layers if trace else []
        parts = [[request] for request in batch] if self._variation.one_at_a_time else [batch]
        with torch.no_grad(), reporting_out_of_memory():
            return [scores for part in parts for scores in score_batch(model, part, top_k, traced)]

    def decode_batch(self, batch: Sequence[GenerateRequest], top_k: int) -> list[Generation]:
        with reporting_out_of_memory():
            return decode_plainly(self.model, [self._start_reply(request) for request in batch], top_k)

    def generate(
        self, requests: Sequence[GenerateRequest], advance: Advance = unreported
    ) -> Iterator[tuple[int, Generation]]:
        if self._source.config.model_type in PACKABLE and len(self._source.devices) == 1:
            model, room = self.model, self.deployment.free_bytes()
            with reporting_out_of_memory():
                yield from PackedDecoder(model, requests, self._start_reply, room, self._takes_graphs()).run(advance)
            return
        for start in range(0, len(requests), PLAIN_BATCH_SIZE):
            batch = requests[start : start + PLAIN_BATCH_SIZE]
            yield from enumerate(self.decode_batch(batch, top_k=1), start)
            advance(sum(request.max_tokens for request in batch))

    def speculate(self, request: GenerateRequest) -> Speculated:
        assert self._drafter is not None
        with reporting_out_of_memory():
            return self._drafter.speculate(self._start_reply(request))

    @contextmanager
    def varied(self) -> Iterator[str]:
        with self._variation.other_backend() as name, self._variation.other_shape():
            yield f"backend {name}, one text a batch"

    def ran(self) -> dict[str, Any]:
        return evidence.describe(self.deployment)

    def close(self) -> None:
        self.deployment.lifetime.close()

    def audit(
        self, batches: Sequence[Sequence[ScoreRequest]], top_k: int, settings: AuditSettings
    ) -> Iterator[AuditReport]:
        run = self._start_audit(settings)
        self._audited_scores.clear()  # an earlier audit's would stand in for this one's forward pass
        for position, batch in enumerate(batches):
            with run.observing():
                scores = self.score(batch, top_k, trace=True)
            report, is_undisturbed = run.follow_up(self.deployment.layers if position == 0 else [])
            if is_undisturbed:
                self._audited_scores[_key(batch, top_k)] = scores
            yield report

    def audit_layers(self, layers: Sequence[int], settings: AuditSettings) -> AuditReport:
        if self._injection and self._injection.fault.site not in ("dispatch", "kernel", "weights"):
            raise UsageError("That fault lies outside the experts, and --layers loads nothing else. Drop one flag.")
        return AuditRun(self.deployment, settings).of_layers(layers)

    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        return list_changes(self.deployment, rare_layer, rare_expert)

    @contextmanager
    def changed(self, change: Change) -> Iterator[None]:
        self._audited_scores.clear()
        previous = self._injection
        with making(change, self.deployment, self._variation) as injection:
            self._injection = injection
            try:
                yield
            finally:
                self._injection = previous

    def fault_is_dormant(self) -> bool:
        return self._injection is not None and not self._injection.has_triggered

    def _start_audit(self, settings: AuditSettings) -> Any:
        return AuditRun(self.deployment, settings)

    def _takes_graphs(self) -> bool:
        """A user's kernel or an injected fault may decide things in Python, and a graph replays one decision."""
        is_stock = self.deployment.dispatcher.name in backends.PURE_TORCH and not self._injection
        return self._source.device.type == "cuda" and is_stock

    def _start_reply(self, request: GenerateRequest) -> DecodeState:
        return DecodeState(request, self.tokenizer, self._source.end_tokens)


def _key(batch: Sequence[ScoreRequest], top_k: int) -> tuple:
    return top_k, *((request.first, *request.tokens) for request in batch)
