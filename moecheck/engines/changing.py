"""Faults and harmless changes for any engine that can be audited, made between the auditor and its layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from moecheck.auditor.faults.changed_layer import ChangedLayer, subject_of
from moecheck.auditor.faults.injection import Injection, list_changes
from moecheck.auditor.protocol import EngineLayer
from moecheck.auditor.report import Change
from moecheck.engines.auditing import Auditable, AuditRequest


class LayerChanges:
    def __init__(self, audited_layers: Callable[[AuditRequest], AbstractContextManager[Sequence[EngineLayer]]]) -> None:
        self._unchanged_layers = audited_layers
        self._change: Change | None = None
        self._injection: Injection | None = None

    @contextmanager
    def audited_layers(self, request: AuditRequest) -> Iterator[Sequence[EngineLayer]]:
        with self._unchanged_layers(request) as layers:
            if self._change is None:
                yield layers
                return
            if not self._change.harmless:
                by_number = {layer.spec.number: layer for layer in layers}
                self._injection = Injection(self._change.name, list(by_number), lambda n: subject_of(by_number[n]))
            yield [ChangedLayer(layer, self._injection or self._change.name) for layer in layers]

    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        with self._unchanged_layers(AuditRequest(layers=[rare_layer])) as (layer,):
            return list_changes(subject_of(layer), rare_expert)

    @contextmanager
    def changed(self, change: Change) -> Iterator[None]:
        self._change = change
        try:
            yield
        finally:
            self._change = self._injection = None

    def fault_is_dormant(self) -> bool:
        is_fault = self._change is not None and not self._change.harmless
        return is_fault and not (self._injection and self._injection.has_triggered)


class ChangingEngine(LayerChanges):
    """For an engine that cannot inject faults itself. All else is the engine's."""

    def __init__(self, engine: Auditable) -> None:
        super().__init__(engine.audited_layers)
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
