"""One of transformers' MoE layers behind the auditor's protocol."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from moecheck.auditor.model import Expert, StoredLayer
from moecheck.auditor.protocol import Call, FailingCall, RealCall
from moecheck.auditor.routers import Router
from moecheck.engines.transformers import failing_call
from moecheck.engines.transformers.agent import Agent
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.describing import layer_spec, stored_layer
from moecheck.engines.transformers.devices import oracles_device
from moecheck.engines.transformers.layers import MoeLayer


class AuditedLayer:
    def __init__(self, deployment: Deployment, agent: Agent, layer: MoeLayer, is_alone: bool, expert_tp: int) -> None:
        """`layer` is the skeleton's. `is_alone`: the model is not loaded, and this layer is only while it is open."""
        self._deployment, self._agent, self._layer, self._is_alone = deployment, agent, layer, is_alone
        self._number = layer.number
        self._router: Router | None = None
        self._device = oracles_device(deployment.source.device if is_alone else agent.device(layer.number))
        self.spec = replace(layer_spec(deployment, layer, self._device), shards=expert_tp)

    @contextmanager
    def opened(self) -> Iterator[StoredLayer]:
        with self._deployment.alone_in_memory(self._layer) if self._is_alone else nullcontext():
            stored = stored_layer(self._deployment, self._layer, self._device)
            self._router = stored.router
            yield stored

    def run_experts(self, call: Call) -> Tensor:
        output, afterwards = self._agent.run_experts(self._number, call)
        for name, part in vars(afterwards).items():
            if part is not getattr(call, name):  # it ran in another process, on a copy
                getattr(call, name).data = part.to(self._device)
        return output.to(self._device)

    def run_router(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        topk_ids, topk_weights = self._agent.run_router(self._number, hidden_states, self._token_ids(hidden_states))
        return topk_ids.to(self._device), topk_weights.to(self._device)

    def run_choice(self, hidden_states: Tensor) -> None:
        """A user's kernel has no way to show it."""

    def run_block(self, hidden_states: Tensor) -> Tensor:
        return self._agent.run_block(self._number, hidden_states, self._token_ids(hidden_states)).to(self._device)

    def real_calls(self) -> Sequence[RealCall]:
        calls = self._agent.real_calls(self._number)
        return [replace(real, call=real.call.map(lambda part: part.to(self._device))) for real in calls]

    def placement(self) -> None:
        """Its ranks answer as one."""

    def loaded_experts(self) -> Sequence[Expert] | None:
        if (tensors := self._agent.loaded_tensors(self._number)) is None:
            return None
        tensors = {name: tensor.to(self._device) for name, tensor in tensors.items()}
        return [self._layer.expert(tensors, expert) for expert in range(self.spec.expert_count)]

    def kernels(self) -> Sequence[str]:
        return self._agent.kernels()

    def reproduction(self, failing: FailingCall) -> dict[str, bytes]:
        target = self._deployment.target
        if max(target.tp, target.ep, self.spec.shards) > 1:  # the script makes one call, on a whole layer
            return {}
        if self._deployment.simulates_experts:  # there is no kernel to mend
            return {}
        return failing_call.files(self._deployment, self._layer, failing)

    def _token_ids(self, hidden_states: Tensor) -> Tensor | None:
        return self._router.token_ids(hidden_states) if self._router else None
