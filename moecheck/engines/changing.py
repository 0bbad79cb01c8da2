"""The selftest's changes for an engine that can be audited, and cannot inject faults itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from moecheck.auditor.faults.changed_layer import ChangedLayer, subject_of
from moecheck.auditor.faults.injection import Injection, list_changes
from moecheck.auditor.protocol import EngineLayer
from moecheck.auditor.report import Change
from moecheck.engines.auditing import Auditable, AuditRequest


class ChangingEngine:
    """Puts each change between the auditor and the engine's layers. All else is the engine's."""

    def __init__(self, engine: Auditable) -> None:
        self._engine = engine
        self._change: Change | None = None
        self._injection: Injection | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    @contextmanager
    def audited_layers(self, request: AuditRequest) -> Iterator[Sequence[EngineLayer]]:
        with self._engine.audited_layers(request) as layers:
            if self._change is None:
                yield layers
                return
            if not self._change.harmless:
                by_number = {layer.spec.number: layer for layer in layers}
                self._injection = Injection(self._change.name, list(by_number), lambda n: subject_of(by_number[n]))
            yield [ChangedLayer(layer, self._injection or self._change.name) for layer in layers]

    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        with self._engine.audited_layers(AuditRequest(layers=[rare_layer])) as (layer,):
            return list_changes(subject_of(layer), rare_expert)

    @contextmanager
    def changed(self, change: Change) -> Iterator[None]:
        self._change = change
        try:
            yield
        finally:
            self._change = self._injection = None

    def fault_is_dormant(self) -> bool:
        return self._injection is not None and not self._injection.has_triggered
