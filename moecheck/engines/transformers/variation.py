"""Computing the same function another way, to measure noise."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from moecheck.auditor.protocol import Call
from moecheck.engines.transformers.backends import builtin_kernels
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.dispatch import CallLog
from moecheck.engines.transformers.kernels import reference_with
from moecheck.engines.transformers.layers import MoeLayer


class Variation:
    def __init__(self, deployment: Deployment) -> None:
        self._dispatcher, self._activations = deployment.dispatcher, deployment.backend.activations
        self._pristine = deployment.pristine
        # Some architectures' own loops raise on a slot that belongs to another rank.
        has_ranks = max(deployment.target.tp, deployment.target.ep) > 1
        self._choices = ("reference", "grouped_mm") if has_ranks else ("eager", "reference")
        self.one_at_a_time = False

    @contextmanager
    def other_backend(self) -> Iterator[str]:
        if self._activations:
            name, kernel = f"reference with {self._activations.name} activations", reference_with(self._activations)
        else:
            name = next(name for name in self._choices if name != self._dispatcher.name)
            kernel = builtin_kernels()[name]

        def on_loaded_weights(layer: MoeLayer, call: Call) -> Tensor:
            return kernel(self._pristine(layer).experts, call.hidden_states, call.topk_ids, call.topk_weights)

        # Its own log: these calls are no evidence about the backend under test.
        with self._dispatcher.swapped(name=name, kernel=on_loaded_weights, log=CallLog()):
            yield name

    @contextmanager
    def other_shape(self) -> Iterator[None]:
        self.one_at_a_time = True
        try:
            yield
        finally:
            self.one_at_a_time = False
