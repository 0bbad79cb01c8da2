"""--inject and selftest on a server. A steady factor goes into its weights; other faults, into the audit's calls."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from moecheck.auditor.report import Change
from moecheck.config.target import Target
from moecheck.engines.auditing import AuditRequest
from moecheck.engines.server.agent.engine import AuditableServer
from moecheck.engines.server.dialect import Dialect
from moecheck.errors import NoVerdict, Unsupported, UsageError
from moecheck.store.ran import Ran

if TYPE_CHECKING:  # these import torch
    from moecheck.auditor.protocol import EngineLayer
    from moecheck.engines.changing import LayerChanges


class InjectableServer(AuditableServer):
    def __init__(self, target: Target, kind: type[Dialect]) -> None:
        super().__init__(target, kind)
        self._waiting_fault = target.inject
        self._changed = self._lifetime.enter_context(ExitStack())
        self._is_in_audit = False

    def ran(self) -> Ran:
        self._inject()
        ran = super().ran()
        if self._target.inject and self._is_in_audit:
            note = "This fault is made in the audit's calls, and not in the server, so it reaches no other check."
            return ran.model_copy(update={"notes": [*ran.notes, note]})
        return ran

    @contextmanager
    def audited_layers(self, request: AuditRequest) -> Iterator[Sequence["EngineLayer"]]:
        self._inject()
        with self._in_audit.audited_layers(request) if self._is_in_audit else super().audited_layers(request) as layers:
            yield layers

    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        self._require_agent()
        changes = self._in_audit.changes(rare_layer, rare_expert)
        return [replace(change, audit_only=not self._can_be_live(change)) for change in changes]

    @contextmanager
    def changed(self, change: Change) -> Iterator[None]:
        with ExitStack() as undo:
            if change.audit_only:
                undo.enter_context(self._in_audit.changed(change))
            else:
                undo.enter_context(self._live(change))
            self._is_in_audit = change.audit_only
            undo.callback(setattr, self, "_is_in_audit", False)
            yield

    def fault_is_dormant(self) -> bool:
        return self._is_in_audit and self._in_audit.fault_is_dormant()

    def close(self) -> None:
        with suppress(NoVerdict):  # an agent restores its weights by itself when its socket closes
            self._changed.close()
        super().close()

    @cached_property
    def _in_audit(self) -> "LayerChanges":
        from moecheck.engines.changing import LayerChanges

        return LayerChanges(super().audited_layers)

    def _inject(self) -> None:
        if name := self._waiting_fault:
            self._waiting_fault = None
            self._require_agent()
            change = Change(name, "", harmless=False)
            self._changed.enter_context(self.changed(replace(change, audit_only=not self._can_be_live(change))))

    def _require_agent(self) -> None:
        try:
            self.prepare_audit()
        except Unsupported as error:
            raise UsageError(f"Cannot inject a fault: {error}.") from error

    def _can_be_live(self, change: Change) -> bool:
        """Never in a server that moecheck did not start, since others may be using it."""
        from moecheck.engines.server.agent.live_faults import live_fault

        if change.harmless or change.unsupported_reason:
            return False
        fault = live_fault(self._model, change.name)
        return fault is not None and not self._target.url and fault.takes_effect()

    @contextmanager
    def _live(self, change: Change) -> Iterator[None]:
        from moecheck.engines.server.agent.live_faults import live_fault

        fault = live_fault(self._model, change.name)
        assert fault
        with self._own_prefix_cache(), fault.applied():
            yield
