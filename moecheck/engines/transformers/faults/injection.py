"""Putting a fault of the catalogue into a loaded model, where every check meets it, and taking it out again."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from moecheck.auditor.faults.catalogue import SITES, Subject
from moecheck.auditor.faults.in_kernel import HARMLESS, Kernel
from moecheck.auditor.faults.in_weights import Victim
from moecheck.auditor.faults.injection import Injection, list_changes
from moecheck.auditor.from_spec import activation_of
from moecheck.auditor.model import Expert
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.protocol import Call
from moecheck.auditor.report import Change
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.describing import layer_spec
from moecheck.engines.transformers.dispatch import CallLog
from moecheck.engines.transformers.faults import in_block, in_drafter
from moecheck.engines.transformers.kernels import eager
from moecheck.engines.transformers.layers import LayerCall, MoeLayer
from moecheck.engines.transformers.variation import Variation

OTHER_BACKEND, OTHER_SHAPE = "other backend", "other batch shape"


class ModelInjection(Injection):
    def __init__(self, text: str, deployment: Deployment) -> None:
        super().__init__(text, [layer.number for layer in deployment.skeleton], partial(_subject, deployment))
        self._deployment = deployment

    @contextmanager
    def applied(self, model: Any, layers: Sequence[MoeLayer], undo: bool) -> Iterator[None]:
        dispatcher, site = self._deployment.dispatcher, self.fault.site
        covered = [layer for layer in layers if self.trigger.covers(layer.number)]
        with ExitStack() as stack:
            if site == "dispatch":
                stack.enter_context(dispatcher.swapped(route=partial(self._bypass, dispatcher.route)))
            elif site in ("kernel", "packed weights"):
                stack.enter_context(dispatcher.swapped(kernel=partial(self._broken_kernel, dispatcher.kernel)))
            elif site == "weights":
                for layer in covered:
                    stack.enter_context(self._damaged(layer, undo))
            elif site == "drafter":
                stack.enter_context(in_drafter.wrong_drafts(model, partial(self.triggers, covered[0].number)))
            else:
                for layer in covered:
                    module = layer.router if site == "router" else in_block.find_shared_expert(layer)
                    stack.enter_context(self._wrapped(module, layer.number))
            yield

    def _bypass(self, route: LayerCall, layer: MoeLayer, call: Call) -> Tensor:
        if not self.triggers(layer.number, len(call)):
            return route(layer, call)
        return eager(self._deployment.pristine(layer).experts, call.hidden_states, call.topk_ids, call.topk_weights)

    def _broken_kernel(self, correct: LayerCall, layer: MoeLayer, call: Call) -> Tensor:
        def shift_packed_scales(_: Kernel, call: Call) -> Tensor:
            experts, down = copy.copy(layer.experts), layer.experts.packed["down_proj"]
            experts.packed = copy.copy(layer.experts.packed)
            experts.packed["down_proj"] = replace(down, scale=down.scale.roll(1, dims=1))
            return correct(replace(layer, experts=experts), call)

        kernel = Kernel(partial(correct, layer), cache(partial(self._oracle, layer)), layer.expert_count)
        action = shift_packed_scales if self.fault.site == "packed weights" else None
        return self.run_kernel(layer.number, kernel, call, layer.first_expert, action)

    def _oracle(self, layer: MoeLayer) -> Oracle:
        layer = self._deployment.pristine(layer)
        tensors, experts = layer.experts.state_dict(), layer.experts

        def read(expert: int) -> Expert:
            first, second = layer.expert(tensors, expert)
            return first.float(), second.float()

        activation = activation_of(self._deployment.source.files.spec, layer.number, experts.has_gate)
        post_norm = experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None
        return Oracle(read, layer.expert_count, activation, post_norm, 8)

    @contextmanager
    def _damaged(self, layer: MoeLayer, undo: bool) -> Iterator[None]:
        deployment, quantizer = self._deployment, self._deployment.quantizer
        saved = {name: tensor.clone() for name, tensor in layer.experts.state_dict().items()} if undo else None
        original = cache(lambda: layer.projections(deployment.read(layer)))
        for expert in range(layer.expert_count):
            if self.trigger.expert in (None, layer.first_expert + expert):
                weight_format = quantizer.weight_format if quantizer else None
                self.fault.action(Victim(layer.projections(), expert, weight_format, original))
                self.has_triggered = True
        deployment.inspect_weights(layer)
        try:
            yield
        finally:
            if saved:
                layer.experts.load_state_dict(saved)
                deployment.inspect_weights(layer)

    @contextmanager
    def _wrapped(self, module: Any, number: int) -> Iterator[None]:
        correct = module.forward

        def forward(hidden_states: Tensor, *others: Any, **named: Any) -> Any:
            bound = partial(correct, hidden_states, *others, **named)
            if not self.triggers(number, hidden_states.shape[:-1].numel()):
                return bound()
            return in_block.WRAPPERS[self.name](bound, self.trigger.factor)

        module.forward = forward
        try:
            yield
        finally:
            module.forward = correct


def changes_of(deployment: Deployment, layer: int, expert: int) -> list[Change]:
    own = [Change(name, "harmless", harmless=True) for name in (OTHER_BACKEND, OTHER_SHAPE)]
    return own + list_changes(_subject(deployment, layer), expert)


@contextmanager
def making(change: Change, deployment: Deployment, variation: Variation) -> Iterator[Injection | None]:
    """Yields the injection, if the change is a fault."""
    dispatcher, model, injection = deployment.dispatcher, deployment.model, None
    with dispatcher.swapped(log=CallLog()), ExitStack() as stack:
        if change.name == OTHER_BACKEND:
            stack.enter_context(variation.other_backend())
        elif change.name == OTHER_SHAPE:
            stack.enter_context(variation.other_shape())
        elif change.harmless:
            stack.enter_context(dispatcher.swapped(kernel=partial(_harmless, change.name, dispatcher.kernel)))
        else:
            injection = ModelInjection(change.name, deployment)
            stack.enter_context(injection.applied(model, deployment.layers, undo=True))
        yield injection


def _harmless(name: str, correct: LayerCall, layer: MoeLayer, call: Call) -> Tensor:
    return HARMLESS[name](partial(correct, layer), call)


def _subject(deployment: Deployment, number: int) -> Subject:
    layer = next(layer for layer in deployment.skeleton if layer.number == number)
    activation = activation_of(deployment.source.files.spec, number, layer.experts.has_gate)
    backend = deployment.backend
    return Subject(
        layer_spec(deployment, layer, deployment.source.device),
        sites=frozenset(SITES if deployment.target.speculative else set(SITES) - {"drafter"}),
        gated=layer.experts.has_gate,
        clamped=activation.limit is not None,
        # A kernel that routes by itself takes no more than the logits from the model's router.
        router_dtype=deployment.source.dtype if layer.router and not backend.takes_logits else None,
        has_shared_expert=in_block.find_shared_expert(layer) is not None,
        weight_format=deployment.quantizer.name if deployment.quantizer else None,
        is_quantized_at_load=not deployment.source.is_quantized,
        is_repacked=any(deployment.is_repacked(live) for live in deployment.layers if live.number == number),
    )
