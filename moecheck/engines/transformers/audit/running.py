"""An audit from start to end: on a loaded model's forward passes, or on single layers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import torch

from moecheck.config.recipe import AuditSettings
from moecheck.engines.auditing import AuditReport
from moecheck.engines.transformers import evidence
from moecheck.engines.transformers.audit.auditor import Auditor
from moecheck.engines.transformers.audit.weights import compare_weights
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.dispatch import LayerCall
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.memory import reporting_out_of_memory
from moecheck.errors import UsageError
from moecheck.progress import track

# On a CPU, the costly calls of the audit are dealt out among the layers of a model that has more than this many.
LAYERS_SWEPT_IN_FULL = 4


class AuditRun:
    def __init__(self, deployment: Deployment, settings: AuditSettings, call: LayerCall | None = None) -> None:
        """`call` reaches a backend that this process does not hold alone, and whose failure no script can repeat."""
        self._deployment = deployment
        self._auditor = Auditor(deployment.backend, call or deployment.dispatcher.call, settings, call is None)

    def observing(self) -> AbstractContextManager[None]:
        return self._deployment.dispatcher.swapped(entry=self._auditor.observe)

    def follow_up(self, layers: Sequence[MoeLayer]) -> tuple[AuditReport, bool]:
        """After a forward pass. Also says whether the passes so far went as they would have without the audit."""
        self._examine(layers, self._deployment.source.device.type == "cpu" and len(layers) > LAYERS_SWEPT_IN_FULL)
        return self._report(), not self._auditor.intervened

    def of_layers(self, numbers: Sequence[int]) -> AuditReport:
        by_number = {layer.number: layer for layer in self._deployment.skeleton}
        if strangers := sorted(set(numbers) - set(by_number)):
            raise UsageError(f"Layer {strangers[0]} is no MoE layer. Choose from {min(by_number)} to {max(by_number)}.")
        for layer in track("layers", [by_number[number] for number in numbers]):
            with self._deployment.alone_in_memory(layer):
                self._examine([layer], spread=False)
                self._auditor.forget(layer)
        return self._report()

    def _examine(self, layers: Sequence[MoeLayer], spread: bool) -> None:
        deployment, auditor = self._deployment, self._auditor
        with torch.no_grad(), reporting_out_of_memory():
            auditor.exercise(layers, spread)
            auditor.explain_failures()
            # Last, so that a kernel that writes to the weights is seen too.
            for layer in layers:
                scales = None
                if deployment.source.compression:
                    scales = cache(partial(deployment.checkpoint.global_scales, deployment.whole(layer)))
                auditor.deviations += compare_weights(layer, deployment.read(layer), deployment.form, scales)

    def _report(self) -> AuditReport:
        self._auditor.notes.update(evidence.caveats(self._deployment))
        return self._auditor.report(self._deployment.source.dtype)
