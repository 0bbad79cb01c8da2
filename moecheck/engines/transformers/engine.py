"""The transformers engine: one model, loaded once, for every check."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from moecheck.agents.dither import dithered, norm_weights
from moecheck.auditor.calls import is_round_robin
from moecheck.auditor.faults.injection import Injection
from moecheck.auditor.protocol import EngineLayer
from moecheck.auditor.report import Change
from moecheck.config.target import Target
from moecheck.engines.auditing import AuditRequest
from moecheck.engines.protocol import GenerateRequest, Generation, ScoreRequest, Scores, Speculated
from moecheck.engines.transformers import backends, evidence
from moecheck.engines.transformers.agent import Agent
from moecheck.engines.transformers.audited_layer import AuditedLayer
from moecheck.engines.transformers.decoding.continuous import PACKABLE, PackedDecoder
from moecheck.engines.transformers.decoding.plain import decode_plainly
from moecheck.engines.transformers.decoding.state import DecodeState
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.faults.injection import ModelInjection, changes_of, making
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.memory import reporting_out_of_memory
from moecheck.engines.transformers.scoring import score_batch
from moecheck.engines.transformers.sharding import require_cuttable
from moecheck.engines.transformers.source import ModelSource
from moecheck.engines.transformers.tokenizer import LocalTokenizer
from moecheck.engines.transformers.variation import Variation
from moecheck.errors import UsageError
from moecheck.progress import Advance, track, unreported
from moecheck.store.ran import Ran

PLAIN_BATCH_SIZE = 8
MAX_PROBE_ON_A_CPU = 256  # tokens


class LocalEngine:
    deployment_class = Deployment

    def __init__(self, target: Target, source: ModelSource) -> None:
        self._source = source
        self.deployment = deployment = self.deployment_class(target, source)
        self._injection: Injection | None = None
        if target.inject:
            self._injection = injection = ModelInjection(target.inject, deployment)
            deployment.tamper = partial(injection.applied, undo=False)
        self.agent = Agent(deployment)
        self._drafter = None
        if target.speculative:
            from moecheck.engines.transformers.decoding.speculative import Drafter

            self._drafter = Drafter(deployment)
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

    def can_dither(self) -> bool:
        return bool(norm_weights(self._source.skeleton))

    def dithered(self, seed: int) -> AbstractContextManager[None]:
        return dithered(norm_weights(self.model), self._source.dtype, seed)

    def ran(self) -> Ran:
        return evidence.describe(self.deployment)

    def close(self) -> None:
        self.deployment.lifetime.close()

    def layer_to_seed(self) -> int:
        hash_layers, layers = self._source.files.spec.hash_layers, self.deployment.skeleton
        layers = layers[hash_layers:] or layers
        return next(filter(self.deployment.checkpoint.is_quantized, layers), layers[0]).number

    @contextmanager
    def audited_layers(self, request: AuditRequest) -> Iterator[Sequence[EngineLayer]]:
        deployment, layers = self.deployment, self._layers_asked_for(request)
        batches = request.batches
        if is_round_robin(self._source.device, len(layers)):  # a long probe is a costly call in every layer
            batches = [batch for batch in batches if len(batch[0].tokens) <= MAX_PROBE_ON_A_CPU]
        self.agent.start(request.expert_tp)
        try:
            if batches:
                for batch in track("audit: real rows", batches):
                    self.observe(batch, request.top_k)
            is_alone = bool(request.layers)
            with reporting_out_of_memory():
                yield [AuditedLayer(deployment, self.agent, layer, is_alone, request.expert_tp) for layer in layers]
        finally:
            self.agent.finish()

    def observe(self, batch: Sequence[ScoreRequest], top_k: int) -> None:
        """A forward pass whose calls the agent keeps. Scoring the same batch next costs nothing."""
        self._audited_scores.pop(_key(batch, top_k), None)
        with self.agent.observing():
            self._audited_scores[_key(batch, top_k)] = self.score(batch, top_k, trace=True)

    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        return changes_of(self.deployment, rare_layer, rare_expert)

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

    def _layers_asked_for(self, request: AuditRequest) -> list[MoeLayer]:
        deployment, spec = self.deployment, self._source.files.spec
        by_number = {layer.number: layer for layer in deployment.skeleton}
        if unknown := sorted(set(request.layers) - set(by_number)):
            raise UsageError(f"Layer {unknown[0]} is no MoE layer. Choose from {min(by_number)} to {max(by_number)}.")
        layers = [by_number[number] for number in request.layers or by_number]
        site = self._injection.fault.site if self._injection else None
        is_in_block = site in ("router", "shared expert")
        if request.layers and (site == "drafter" or (is_in_block and spec.unknown_router)):
            raise UsageError("That fault is outside what --layers loads. Drop one flag.")
        quantizer = deployment.quantizer if deployment.backend.quant else None
        require_cuttable(layers[0], request.expert_tp, quantizer.weight_format if quantizer else None)
        return layers

    def _takes_graphs(self) -> bool:
        """A user's kernel or an injected fault may decide things in Python, and a graph replays one decision."""
        is_stock = self.deployment.dispatcher.name in backends.PURE_TORCH and not self._injection
        return self._source.device.type == "cuda" and is_stock

    def _start_reply(self, request: GenerateRequest) -> DecodeState:
        return DecodeState(request, self.tokenizer, self._source.end_tokens)


def _key(batch: Sequence[ScoreRequest], top_k: int) -> tuple:
    return top_k, *((request.first, *request.tokens) for request in batch)
