"""--inject and selftest on a server. What its weights can hold goes there; other faults go into the audit's calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from moecheck.auditor.report import Change
from moecheck.config.target import Target
from moecheck.engines.auditing import AuditRequest
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server.agent.agent import Agent
from moecheck.engines.server.agent.tracing import Tracing
from moecheck.engines.server.engine import ServerEngine
from moecheck.errors import NonFiniteReply, NoVerdict, Unsupported, UsageError
from moecheck.store.ran import Ran

if TYPE_CHECKING:  # these import torch
    from moecheck.auditor.protocol import EngineLayer
    from moecheck.engines.changing import LayerChanges

SHORT_PROMPT, SHORT_REPLY = "Once upon a time", 4

Layers = Callable[[AuditRequest], AbstractContextManager[Sequence["EngineLayer"]]]


class Injector:
    def __init__(self, target: Target, engine: ServerEngine, agent: Agent, tracing: Tracing, unchanged: Layers) -> None:
        self._target, self._engine, self._agent, self._tracing = target, engine, agent, tracing
        self._unchanged_layers = unchanged
        self._waiting_fault = target.inject
        self._changed = ExitStack()
        self._is_in_audit = False
        self._first_wrong_position = 0  # of a fault of late positions

    def inject(self) -> None:
        """The target's fault, at the first need."""
        if name := self._waiting_fault:
            self._waiting_fault = None
            from moecheck.agent_client.step_faults import is_step_fault

            change = Change(name, "", harmless=False)
            self._require_agent(for_calls=not is_step_fault(name))
            if not is_step_fault(name):
                change = replace(change, audit_only=not self._can_be_live(change))
            self._changed.enter_context(self.changed(change))

    def noted_in(self, ran: Ran) -> Ran:
        if self._target.inject and self._is_in_audit:
            note = "This fault is made in the audit's calls, and not in the server, so it reaches no other check."
            return ran.model_copy(update={"notes": [*ran.notes, note]})
        return ran

    def audited_layers(self, request: AuditRequest) -> AbstractContextManager[Sequence["EngineLayer"]]:
        self.inject()
        return self._in_audit.audited_layers(request) if self._is_in_audit else self._unchanged_layers(request)

    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        self._require_agent()
        changes = self._in_audit.changes(rare_layer, rare_expert)
        changes = [replace(change, audit_only=not self._can_be_live(change)) for change in changes]
        if self._target.url:
            return changes
        try:
            self._tracing.prepare()
        except Unsupported:  # no other check is meant to see a step fault
            return changes
        from moecheck.agent_client.step_faults import list_step_faults

        is_quantized = self._engine.ran().quant != "none"
        return changes + list_step_faults(self._agent.ranks, rare_layer, rare_expert, is_quantized)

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
        if (positions := self._tracing.positions) is not None and self._first_wrong_position >= positions:
            return True
        return self._is_in_audit and self._in_audit.fault_is_dormant()

    def close(self) -> None:
        with suppress(NoVerdict):  # an agent restores its weights by itself when its socket closes
            self._changed.close()

    @cached_property
    def _in_audit(self) -> "LayerChanges":
        from moecheck.engines.changing import LayerChanges

        return LayerChanges(self._unchanged_layers)

    def _require_agent(self, for_calls: bool = True) -> None:
        try:
            self._agent.ranks  # noqa: B018
            if for_calls:
                self._agent.model  # noqa: B018
        except Unsupported as error:
            raise UsageError(f"Cannot inject a fault: {error}.") from error

    def _can_be_live(self, change: Change) -> bool:
        """Never in a server that moecheck did not start, since others may be using it."""
        from moecheck.agent_client.live_faults import live_fault

        if change.harmless or change.unsupported_reason:
            return False
        fault = live_fault(self._agent.model, change.name)
        return fault is not None and not self._target.url and fault.takes_effect()

    @contextmanager
    def _live(self, change: Change) -> Iterator[None]:
        from moecheck.agent_client.live_faults import live_fault
        from moecheck.agent_client.step_faults import is_step_fault

        if is_step_fault(change.name):
            applied = self._in_steps(change.name)
        else:
            fault = live_fault(self._agent.model, change.name)
            assert fault
            applied = fault.applied()
        with self._engine.own_prefix_cache(), applied:
            yield

    @contextmanager
    def _in_steps(self, text: str) -> Iterator[None]:
        from moecheck.agent_client.step_faults import StepFault

        if self._target.url:
            raise UsageError(f"Cannot inject '{text}' into a server that others may be using. Drop --url.")
        fault = StepFault(text, self._agent.ranks, self._agent.layers(), self._agent.checkpoint.layers[0].count)
        self._first_wrong_position = fault.trigger.position
        try:
            with fault.applied(self._short_reply):
                yield
        finally:
            self._first_wrong_position = 0

    def _short_reply(self) -> list[float] | None:
        """Its logprobs. None: they are not numbers."""
        request = GenerateRequest(self._engine.tokenizer.encode(SHORT_PROMPT), SHORT_REPLY)
        try:
            (reply,) = self._engine.decode_batch([request], top_k=5)
        except NonFiniteReply:
            return None
        assert reply.logprobs
        return reply.logprobs.top.flatten().tolist()
