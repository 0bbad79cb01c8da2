"""--inject and selftest on a server. What its weights can hold goes there; other faults go into the audit's calls."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from moecheck.auditor.report import Change
from moecheck.config.target import Target
from moecheck.engines.auditing import AuditRequest
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server.agent.tracing import TraceableServer
from moecheck.engines.server.dialect import Dialect
from moecheck.errors import NonFiniteReply, NoVerdict, Unsupported, UsageError
from moecheck.store.ran import Ran

if TYPE_CHECKING:  # these import torch
    from moecheck.auditor.protocol import EngineLayer
    from moecheck.engines.changing import LayerChanges

SHORT_PROMPT, SHORT_REPLY = "Once upon a time", 4


class InjectableServer(TraceableServer):
    def __init__(self, target: Target, kind: type[Dialect]) -> None:
        super().__init__(target, kind)
        self._waiting_fault = target.inject
        self._changed = self._lifetime.enter_context(ExitStack())
        self._is_in_audit = False
        self._first_wrong_position = 0  # of a fault of late positions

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
        changes = [replace(change, audit_only=not self._can_be_live(change)) for change in changes]
        if self._target.url:
            return changes
        try:
            self.prepare_trace()
        except Unsupported:  # no other check is meant to see a step fault
            return changes
        from moecheck.engines.server.agent.step_faults import list_step_faults

        is_quantized = self.ran().quant != "none"
        return changes + list_step_faults(self._reached_ranks(), rare_layer, rare_expert, is_quantized)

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
        if self._traced_positions is not None and self._first_wrong_position >= self._traced_positions:
            return True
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
            from moecheck.engines.server.agent.step_faults import is_step_fault

            change = Change(name, "", harmless=False)
            self._require_agent(for_calls=not is_step_fault(name))
            if not is_step_fault(name):
                change = replace(change, audit_only=not self._can_be_live(change))
            self._changed.enter_context(self.changed(change))

    def _require_agent(self, for_calls: bool = True) -> None:
        try:
            self._reached_ranks()
            if for_calls:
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
        from moecheck.engines.server.agent.step_faults import is_step_fault

        if is_step_fault(change.name):
            applied = self._in_steps(change.name)
        else:
            fault = live_fault(self._model, change.name)
            assert fault
            applied = fault.applied()
        with self._own_prefix_cache(), applied:
            yield

    @contextmanager
    def _in_steps(self, text: str) -> Iterator[None]:
        from moecheck.engines.server.agent.step_faults import StepFault

        if self._target.url:
            raise UsageError(f"Cannot inject '{text}' into a server that others may be using. Drop --url.")
        fault = StepFault(text, self._reached_ranks(), self._kernels(), self._stored_layers[0].count)
        self._first_wrong_position = fault.trigger.position
        try:
            with fault.applied(self._short_reply):
                yield
        finally:
            self._first_wrong_position = 0

    def _short_reply(self) -> list[float] | None:
        """Its logprobs. None: they are not numbers."""
        request = GenerateRequest(self.tokenizer.encode(SHORT_PROMPT), SHORT_REPLY)
        try:
            (reply,) = self.decode_batch([request], top_k=5)
        except NonFiniteReply:
            return None
        assert reply.logprobs
        return reply.logprobs.top.flatten().tolist()
