"""The transformers engine: one model, loaded once, for every check."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from moecheck.config.recipe import AuditSettings
from moecheck.config.target import Target
from moecheck.engines.auditing import AuditReport, Change
from moecheck.engines.local import backends, evidence
from moecheck.engines.local.audit.auditor import Auditor
from moecheck.engines.local.audit.weights import compare_weights
from moecheck.engines.local.checkpoint import Checkpoint
from moecheck.engines.local.decoding.packed import PACKABLE, PackedDecoder
from moecheck.engines.local.decoding.plain import decode_plainly
from moecheck.engines.local.decoding.reply import Reply
from moecheck.engines.local.dispatch import CallLog, Dispatcher
from moecheck.engines.local.faults.catalogue import FAULTS
from moecheck.engines.local.faults.harmless import KERNEL_CHANGES
from moecheck.engines.local.faults.injection import Injection
from moecheck.engines.local.layers import MoeLayer, find_moe_layers
from moecheck.engines.local.memory import reporting_out_of_memory, require_memory
from moecheck.engines.local.quant import find_format, looks_quantized, quantize
from moecheck.engines.local.scoring import score_batch
from moecheck.engines.local.source import ModelSource
from moecheck.engines.local.tokenizer import LocalTokenizer
from moecheck.engines.protocol import GenerateRequest, Generation, ScoreRequest, Scores
from moecheck.errors import UsageError
from moecheck.progress import Advance, track, unreported

PLAIN_BATCH_SIZE = 8
# On a CPU, the costly calls of the audit are dealt out among the layers of a model that has more than this many.
LAYERS_SWEPT_IN_FULL = 4
OTHER_BACKEND, OTHER_SHAPE = "other backend", "other batch shape"


def open_engine(target: Target) -> "LocalEngine":
    return LocalEngine(target, ModelSource(target))


class LocalEngine:
    def __init__(self, target: Target, source: ModelSource) -> None:
        self._target, self._source = target, source
        self._form = find_format(target.quant)
        self._skeleton = find_moe_layers(source.skeleton)
        self._injection = Injection(target.inject, self._skeleton, self._form) if target.inject else None
        name = target.backend or backends.DEFAULT_BACKEND
        self._dispatcher = Dispatcher(target.portable()["backend"] or name, backends.find_kernel(name))
        backends.require_installed(name, self._skeleton[0], source.device)
        self._lifetime = ExitStack()
        self._layers: list[MoeLayer] = []
        self._due: list[int] = []
        self._unquantized: list[int] = []
        self._audited_scores: dict[tuple, list[Scores]] = {}
        self._one_at_a_time = False

    @property
    def tokenizer(self) -> LocalTokenizer:
        return self._source.tokenizer

    @property
    def context_length(self) -> int:
        return getattr(self._source.config.get_text_config(), "max_position_embeddings", None) or 2**20

    @cached_property
    def model(self) -> Any:
        model = self._source.load()
        stated = model.generation_config.eos_token_id
        ends = [*(stated if isinstance(stated, list) else [stated]), self.tokenizer.end_token]
        self._end_tokens = frozenset(token for token in ends if token is not None)
        self._layers = find_moe_layers(model)
        self._prepare(self._layers, self._lifetime)
        return model

    def score(self, batch: Sequence[ScoreRequest], top_k: int, trace: bool = False) -> list[Scores]:
        if trace and (scores := self._audited_scores.pop(_key(batch, top_k), None)):
            return scores
        model = self.model
        parts = [[request] for request in batch] if self._one_at_a_time else [batch]
        with torch.no_grad(), reporting_out_of_memory():
            return [s for part in parts for s in score_batch(model, part, top_k, self._layers if trace else [])]

    def decode_batch(self, batch: Sequence[GenerateRequest], top_k: int) -> list[Generation]:
        with reporting_out_of_memory():
            return decode_plainly(self.model, [self._start_reply(request) for request in batch], top_k)

    def generate(
        self, requests: Sequence[GenerateRequest], advance: Advance = unreported
    ) -> Iterator[tuple[int, Generation]]:
        if self._source.config.model_type in PACKABLE:
            # A user's kernel or an injected fault may decide things in Python, and a graph replays one decision.
            is_stock = self._dispatcher.name in backends.PURE_TORCH and not self._injection
            graphs = self._source.device.type == "cuda" and is_stock
            with reporting_out_of_memory():
                yield from PackedDecoder(self.model, requests, self._start_reply, graphs).run(advance)
            return
        for start in range(0, len(requests), PLAIN_BATCH_SIZE):
            batch = requests[start : start + PLAIN_BATCH_SIZE]
            yield from enumerate(self.decode_batch(batch, top_k=1), start)
            advance(sum(request.max_tokens for request in batch))

    @contextmanager
    def varied(self) -> Iterator[str]:
        with self._other_backend() as name, self._other_shape():
            yield f"backend {name}, one text a batch"

    def ran(self) -> dict[str, Any]:
        return {
            "engine": self._target.engine,
            "model": self._target.portable()["model"],
            **evidence.describe_model(self._source, self._skeleton),
            "backend": self._dispatcher.name,
            **evidence.describe_calls(self._dispatcher, self._due),
            "quant": self._target.quant,
            "quantization": "simulated" if self._form else None,
            "layers_unquantized": self._unquantized,
        }

    def close(self) -> None:
        self._lifetime.close()

    def audit(
        self, batches: Sequence[Sequence[ScoreRequest]], top_k: int, settings: AuditSettings
    ) -> Iterator[AuditReport]:
        auditor = Auditor(self._dispatcher, settings)
        self._audited_scores.clear()  # an earlier audit's would stand in for this one's forward pass
        for position, batch in enumerate(batches):
            with self._dispatcher.swapped(entry=auditor.observe):
                scores = self.score(batch, top_k, trace=True)
            if not auditor.intervened:
                self._audited_scores[_key(batch, top_k)] = scores
            spread = self._source.device.type == "cpu" and len(self._layers) > LAYERS_SWEPT_IN_FULL
            self._finish_audit(auditor, self._layers if position == 0 else [], spread)
            yield auditor.report(self._source.dtype)

    def audit_layers(self, layers: Sequence[int], settings: AuditSettings) -> AuditReport:
        by_number = {layer.number: layer for layer in self._skeleton}
        if strangers := sorted(set(layers) - set(by_number)):
            raise UsageError(f"Layer {strangers[0]} is no MoE layer. Choose from {min(by_number)} to {max(by_number)}.")
        if self._injection and self._injection.fault.site in ("router", "shared expert"):
            raise UsageError("That fault lies outside the experts, and --layers loads nothing else. Drop one flag.")
        auditor = Auditor(self._dispatcher, settings)
        for layer in track("layers", [by_number[number] for number in layers]):
            with self._alone_in_memory(layer):
                self._finish_audit(auditor, [layer], spread=False)
                auditor.forget(layer)
        return auditor.report(self._source.dtype)

    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        layer = next(layer for layer in self._skeleton if layer.number == rare_layer)
        changes = [Change(name, "harmless", harmless=True) for name in (OTHER_BACKEND, OTHER_SHAPE, *KERNEL_CHANGES)]
        for name, fault in FAULTS.items():
            options = fault.selftest.format(layer=rare_layer, expert=rare_expert)
            spec = f"{name}:{options}" if options else name
            changes.append(Change(spec, fault.kind, harmless=False, obstacle=fault.obstacle(layer, self._form)))
        return changes

    @contextmanager
    def changed(self, change: Change) -> Iterator[None]:
        dispatcher = self._dispatcher
        self._audited_scores.clear()
        with dispatcher.swapped(log=CallLog()), ExitStack() as stack:
            stack.callback(self._inspect_formats, self._layers)
            if change.name == OTHER_BACKEND:
                stack.enter_context(self._other_backend())
            elif change.name == OTHER_SHAPE:
                stack.enter_context(self._other_shape())
            elif change.harmless:
                stack.enter_context(dispatcher.swapped(kernel=KERNEL_CHANGES[change.name](dispatcher.kernel)))
            else:
                injection = Injection(change.name, self._skeleton, self._form)
                stack.enter_context(injection.applied(dispatcher, self._layers, self._read, undo=True))
            self._inspect_formats(self._layers)
            yield

    def _prepare(self, layers: Sequence[MoeLayer], lifetime: ExitStack) -> None:
        for layer in layers:
            self._dispatcher.attach(layer)
        if self._form:
            for layer in track(f"quantizing to {self._form.name} (simulated)", layers):
                quantize(layer, self._form)
        if self._injection:
            lifetime.enter_context(self._injection.applied(self._dispatcher, layers, self._read, undo=False))
        self._due += [layer.number for layer in layers]
        self._inspect_formats(layers)

    def _inspect_formats(self, layers: Sequence[MoeLayer]) -> None:
        others = set(self._unquantized) - {layer.number for layer in layers}
        found = {layer.number for layer in layers if self._form and not looks_quantized(layer, self._form)}
        self._unquantized = sorted(others | found)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._source)

    def _read(self, layer: MoeLayer) -> dict[str, Tensor]:
        return self._checkpoint.read(layer)

    def _start_reply(self, request: GenerateRequest) -> Reply:
        return Reply(request, self.tokenizer, self._end_tokens)

    def _finish_audit(self, auditor: Auditor, layers: Sequence[MoeLayer], spread: bool) -> None:
        with torch.no_grad(), reporting_out_of_memory():
            auditor.exercise(layers, spread)
            auditor.explain_failures()
            # Last, so that a kernel that writes to the weights is seen too.
            for layer in layers:
                auditor.deviations += compare_weights(layer, self._read(layer), self._form)

    @contextmanager
    def _alone_in_memory(self, layer: MoeLayer) -> Iterator[None]:
        experts = layer.experts.requires_grad_(False)
        require_memory(2 * sum(parameter.nbytes for parameter in experts.parameters()), self._source.device)
        experts.to_empty(device=self._source.device).load_state_dict(self._read(layer))
        with ExitStack() as lifetime:
            lifetime.callback(experts.to_empty, device="meta")
            self._prepare([layer], lifetime)
            yield

    @contextmanager
    def _other_backend(self) -> Iterator[str]:
        name = "eager" if self._dispatcher.name != "eager" else "reference"
        # Its own log: these calls are no evidence about the backend under test.
        with self._dispatcher.swapped(name=name, kernel=backends.find_kernel(name), log=CallLog()):
            yield name

    @contextmanager
    def _other_shape(self) -> Iterator[None]:
        self._one_at_a_time = True
        try:
            yield
        finally:
            self._one_at_a_time = False


def _key(batch: Sequence[ScoreRequest], top_k: int) -> tuple:
    return top_k, *((request.first, *request.tokens) for request in batch)
