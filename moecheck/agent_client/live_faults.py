"""Those faults of the catalogue that are a steady factor on some experts, made in a server's own weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from moecheck.agent_client.layer import ServedLayer
from moecheck.agent_client.model import LiveModel
from moecheck.agent_client.transport import Refusal
from moecheck.auditor.faults.changed_layer import subject_of
from moecheck.auditor.faults.injection import Injection
from moecheck.auditor.rounding import Random
from moecheck.auditor.settling import lone_experts

FACTORS = ("scale", "routed-scale", "double-allreduce")
ZEROS = ("dead-expert",)
ROWS = 16
MAX_SHARE_MISSED = 0.25  # of the change that was asked for


@dataclass(frozen=True)
class LiveFault:
    model: LiveModel
    layers: Sequence[ServedLayer]
    experts: Sequence[int]
    factor: float

    @contextmanager
    def applied(self) -> Iterator[None]:
        try:
            self.model.scale(self.layers, self.experts, self.factor)
            yield
        finally:
            self.model.restore()

    def takes_effect(self) -> bool:
        """A kernel may have a copy of the scales, and a format may have no such step, as MXFP4 has none of 3%."""
        layer, experts = self.layers[0], self.experts[:1]
        spec = layer.spec
        rows = Random(0, spec.device).normal(ROWS, spec.hidden_size).to(spec.dtype)
        call = lone_experts(layer, rows, torch.tensor(experts, device=spec.device))
        with layer.opened():
            before = layer.run_experts(call)
            try:
                with LiveFault(self.model, [layer], experts, self.factor).applied():
                    after = layer.run_experts(call)
            except Refusal:
                return False
        gain = float((after * before).sum() / before.square().sum())
        return abs(gain - self.factor) < MAX_SHARE_MISSED * abs(self.factor - 1)


def live_fault(model: LiveModel, text: str) -> LiveFault | None:
    """None: it is of another kind, or does not always trigger. A fault that cannot apply at all is refused."""
    injection = Injection(text, list(model.layers), lambda number: subject_of(model.layers[number]))
    trigger = injection.trigger
    if injection.name not in (*FACTORS, *ZEROS) or trigger.tokens or trigger.after or trigger.p < 1:
        return None
    layers = [layer for number, layer in model.layers.items() if trigger.covers(number)]
    experts = range(layers[0].spec.expert_count) if trigger.expert is None else [trigger.expert]
    return LiveFault(model, layers, experts, 0.0 if injection.name in ZEROS else trigger.factor)
