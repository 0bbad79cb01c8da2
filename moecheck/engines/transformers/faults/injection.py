"""Putting a fault of the catalogue into a loaded model, and taking it out again."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.dispatch import Dispatcher
from moecheck.engines.transformers.faults import in_block, in_kernel
from moecheck.engines.transformers.faults.catalogue import FAULTS
from moecheck.engines.transformers.faults.in_weights import Victim
from moecheck.engines.transformers.faults.trigger import Trigger
from moecheck.engines.transformers.kernels import eager
from moecheck.engines.transformers.layers import Kernel, MoeLayer
from moecheck.errors import UsageError, unknown_name


class Injection:
    def __init__(self, spec: str, deployment: Deployment) -> None:
        """Refuses a fault that could not trigger: it would look like one that the checks missed."""
        name, _, options = spec.partition(":")
        if name not in FAULTS:
            raise unknown_name("fault", name, FAULTS)
        self.fault, self._deployment, skeleton = FAULTS[name], deployment, deployment.skeleton
        self._trigger = trigger = Trigger.parse(f"{self.fault.defaults},{options}")
        self.has_triggered = False
        covered = [layer for layer in skeleton if trigger.covers(layer.number)]
        if not covered:
            obstacle: str | None = f"the MoE layers are {skeleton[0].number} to {skeleton[-1].number}"
        elif trigger.expert is not None and trigger.expert >= covered[0].expert_count:
            obstacle = f"the experts are 0 to {covered[0].expert_count - 1}"
        elif trigger.expert is not None and self.fault.site not in ("kernel", "weights"):
            obstacle = "it is not a fault of one expert"
        elif self.fault.site == "weights" and (trigger.tokens or trigger.after or trigger.p < 1):
            obstacle = "a fault in the weights takes only layer and expert"
        elif self.fault.site == "shared expert" and trigger.factor == 1:
            obstacle = "a factor of 1 changes nothing"
        else:
            obstacle = self.fault.obstacle(covered[0], deployment)
        if obstacle:
            raise UsageError(f"Cannot inject '{spec}': {obstacle}.")

    @contextmanager
    def applied(self, model: Any, layers: Sequence[MoeLayer], undo: bool) -> Iterator[None]:
        dispatcher = self._deployment.dispatcher
        covered = [layer for layer in layers if self._trigger.covers(layer.number)]
        with ExitStack() as stack:
            if self.fault.site == "dispatch":
                stack.enter_context(dispatcher.swapped(route=self._bypass(dispatcher)))
            elif self.fault.site == "kernel":
                stack.enter_context(dispatcher.swapped(kernel=self._broken_kernel(dispatcher, layers)))
            elif self.fault.site == "weights":
                for layer in covered:
                    if undo:
                        sound = {name: tensor.clone() for name, tensor in layer.experts.state_dict().items()}
                        stack.callback(layer.experts.load_state_dict, sound)
                    self._damage(layer)
            elif self.fault.site == "drafter":
                stack.enter_context(self.fault.action(model, partial(self._triggers, covered[0].number)))
            else:
                find = in_block.find_router if self.fault.site == "router" else in_block.find_shared_expert
                for layer in covered:
                    stack.enter_context(self._wrapped(find(layer), layer.number))
            yield

    def _triggers(self, layer: int, tokens: int) -> bool:
        triggers = self._trigger.triggers(layer, tokens)
        self.has_triggered |= triggers
        return triggers

    def _bypass(self, dispatcher: Dispatcher) -> Any:
        sound = dispatcher.route

        def route(layer: MoeLayer, *call: Tensor) -> Tensor:
            triggers = self._triggers(layer.number, len(call[0]))
            return eager(layer.experts, *call) if triggers else sound(layer, *call)

        return route

    def _broken_kernel(self, dispatcher: Dispatcher, layers: Sequence[MoeLayer]) -> Any:
        sound, trigger = dispatcher.kernel, self._trigger
        broken = self._watched_fault(sound)
        if trigger.expert is not None:
            broken = in_kernel.for_one_expert(sound, broken, trigger.expert - layers[0].first_expert)
        number_of = {layer.experts: layer.number for layer in layers}

        def kernel(experts: Any, *call: Tensor) -> Tensor:
            return (broken if trigger.triggers(number_of[experts], len(call[0])) else sound)(experts, *call)

        return kernel

    def _watched_fault(self, correct: Kernel) -> Kernel:
        """The broken kernel. It has triggered once it does anything but pass a call on, and the output back."""
        passed_on: list[tuple[Any, list[Tensor]]] = []

        def spy(experts: Any, *call: Tensor) -> Tensor:
            output = correct(experts, *call)
            if not self.has_triggered:
                passed_on.append((experts, [*call, output.clone()]))
            return output

        broken = self.fault.action(spy, self._trigger.factor)

        def kernel(experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
            output = broken(experts, hidden_states, topk_ids, topk_weights)
            # The weights are all zero if the fault is of one expert, and no token was routed to it.
            if not self.has_triggered and topk_weights.any():
                whole = [hidden_states, topk_ids, topk_weights, output]
                self.has_triggered = not any(
                    module is experts and all(map(torch.equal, tensors, whole)) for module, tensors in passed_on
                )
            passed_on.clear()
            return output

        return kernel

    def _damage(self, layer: MoeLayer) -> None:
        original = cache(lambda: layer.projections(self._deployment.read(layer)))
        for expert in range(layer.expert_count):
            if self._trigger.expert in (None, layer.first_expert + expert):
                self.fault.action(Victim(layer, expert, self._deployment.form, original))
                self.has_triggered = True

    @contextmanager
    def _wrapped(self, module: Any, number: int) -> Iterator[None]:
        sound = module.forward

        def forward(hidden: Tensor, *others: Any, **named: Any) -> Any:
            bound = partial(sound, hidden, *others, **named)
            triggers = self._triggers(number, hidden.shape[:-1].numel())
            return self.fault.action(bound, self._trigger.factor) if triggers else bound()

        module.forward = forward
        try:
            yield
        finally:
            module.forward = sound
