"""A fault or a harmless change in any engine's layer, through the protocol alone. Only the audit meets it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from moecheck.auditor.faults.catalogue import Subject
from moecheck.auditor.faults.in_kernel import HARMLESS, Kernel
from moecheck.auditor.faults.injection import Injection
from moecheck.auditor.model import Expert, StoredLayer
from moecheck.auditor.oracle import Oracle, shared_output
from moecheck.auditor.placement import Placement
from moecheck.auditor.protocol import Call, EngineLayer, FailingCall, RealCall, by_rank


def subject_of(layer: EngineLayer) -> Subject:
    with layer.opened() as stored:
        return Subject(
            layer.spec,
            sites=frozenset({"kernel", "router", "shared expert"}),
            gated=stored.gated,
            clamped=stored.activation.limit is not None,
            router_dtype=stored.router.dtype if stored.router and stored.block else None,
            has_shared_expert=bool(stored.block and stored.block.shared),
        )


class ChangedLayer:
    def __init__(self, layer: EngineLayer, change: Injection | str) -> None:
        """`change` is a fault, or the name of a harmless change."""
        self._layer, self._change, self.spec = layer, change, layer.spec

    @contextmanager
    def opened(self) -> Iterator[StoredLayer]:
        with self._layer.opened() as stored:
            self._stored, self._oracle = stored, Oracle.of(stored, self.spec.expert_count)
            yield stored

    def run_experts(self, call: Call) -> Tensor:
        if isinstance(self._change, str):
            return HARMLESS[self._change](self._run, call)
        if self._change.fault.site != "kernel":
            return self._run(call)
        kernel = Kernel(self._run, lambda: self._oracle, self.spec.expert_count)
        return self._change.run_kernel(self.spec.number, kernel, call)

    def run_router(self, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
        routing = self._layer.run_router(hidden_states.clone())
        return self._wrong_routing(hidden_states) or routing if routing else None

    def run_choice(self, hidden_states: Tensor) -> Tensor | None:
        routing = self._wrong_routing(hidden_states)
        return routing[0] if routing else self._layer.run_choice(hidden_states)

    def run_block(self, hidden_states: Tensor) -> Tensor:
        output, router, block = self._layer.run_block(hidden_states.clone()), self._stored.router, self._stored.block
        assert router and block
        if routing := self._wrong_routing(hidden_states):
            right = router.for_rows(hidden_states).route(router.logits(hidden_states))
            rows = block.experts_input(hidden_states)
            wrong, correct = (block.routed_term(self._oracle(Call(rows, *each))[0]) for each in (routing, right))
            output = output + wrong - correct
        if block.shared and (injection := self._triggered("shared expert", len(hidden_states))):
            output = output + (injection.trigger.factor - 1) * shared_output(block.shared, hidden_states)
        return output.to(hidden_states.dtype)

    def placement(self) -> Placement | None:
        return self._layer.placement()

    def real_calls(self) -> Sequence[RealCall]:
        return self._layer.real_calls()

    def loaded_experts(self) -> Sequence[Expert] | None:
        return self._layer.loaded_experts()

    def kernels(self) -> Sequence[str]:
        return self._layer.kernels()

    def reproduction(self, failing: FailingCall) -> dict[str, bytes]:
        return {}

    def _run(self, call: Call) -> Tensor:
        """The first rank's. On a copy, since a change may use the rows again and the kernel may work in place."""
        return by_rank(self._layer.run_experts(replace(call, hidden_states=call.hidden_states.clone())))[0]

    def _wrong_routing(self, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
        injection, router = self._triggered("router", len(hidden_states)), self._stored.router
        if not (injection and router):
            return None
        return injection.fault.action(router.for_rows(hidden_states), router.logits(hidden_states))

    def _triggered(self, site: str, tokens: int) -> Injection | None:
        change = self._change
        if isinstance(change, Injection) and change.fault.site == site and change.triggers(self.spec.number, tokens):
            return change
        return None
