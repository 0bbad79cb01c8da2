"""The engine's side of the audit: it calls the model's layers as it is told, and judges nothing."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import Tensor

from moecheck.auditor.protocol import Call, DeviceCrashed, RealCall
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.memory import reporting_out_of_memory
from moecheck.engines.transformers.sharding import ShardedExperts
from moecheck.errors import KernelError


class Agent:
    """Layers go by their numbers, so that the same can be asked of every rank."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._dispatcher = deployment, deployment.dispatcher
        self._real: dict[int, list[RealCall]] = defaultdict(list)
        self._whole_backend = deployment.dispatcher.backend

    def start(self, expert_tp: int) -> None:
        self._real.clear()
        if expert_tp > 1:
            self._dispatcher.backend = ShardedExperts(self._whole_backend, expert_tp)

    def finish(self) -> None:
        self._real.clear()
        self._dispatcher.backend = self._whole_backend

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Keeps every call of a forward pass. A kernel that raises ends the pass, and that is kept too."""

        def keep(layer: MoeLayer, call: Call) -> Tensor:
            kept = call.map(lambda part: part.to("cpu", copy=True))
            try:
                output = self._call(layer, call)
            except KernelError as error:
                self._real[layer.number].append(RealCall(kept, None, str(error)))
                raise
            self._real[layer.number].append(RealCall(kept, output.to("cpu", copy=True)))
            return output

        with self._dispatcher.swapped(entry=keep):
            try:
                yield
            except DeviceCrashed:
                raise
            except KernelError:
                return

    def real_calls(self, number: int) -> list[RealCall]:
        return self._real[number]

    @torch.no_grad()
    def run_experts(self, number: int, call: Call) -> tuple[Tensor, Call]:
        """Also gives the call as the kernel has left it."""
        layer = self._deployment.live(number)
        call = call.map(lambda part: part.to(layer.device))
        return self._call(layer, call), call

    def run_router(self, number: int, hidden_states: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Through the block, so that these are the very ids and weights that its experts get."""
        calls = []

        def keep(_: MoeLayer, call: Call) -> Tensor:
            calls.append(call)
            raise _Routed

        with self._dispatcher.swapped(entry=keep), suppress(_Routed):
            self.run_block(number, hidden_states, token_ids)
        return calls[0].topk_ids, calls[0].topk_weights

    @torch.no_grad()
    def run_block(self, number: int, hidden_states: Tensor, token_ids: Tensor | None) -> Tensor:
        layer, simulated = self._deployment.live(number), self._deployment.dense_inputs
        # The simulation of a shared expert's inputs is moecheck's own, and would only blur the block's sum.
        with reporting_out_of_memory(), simulated.paused() if simulated else nullcontext():
            return layer.run_block(hidden_states.to(layer.device), token_ids)

    def loaded_tensors(self, number: int) -> dict[str, Tensor] | None:
        return self._deployment.loaded_tensors(self._deployment.live(number))

    def device(self, number: int) -> torch.device:
        return self._deployment.live(number).device

    def kernels(self) -> list[str]:
        return [self._dispatcher.name, *sorted(self._dispatcher.log.builtins - {self._dispatcher.name})]

    def _call(self, layer: MoeLayer, call: Call) -> Tensor:
        try:
            return self._dispatcher.call(layer, call)
        finally:
            _await_device(layer.number, call)


class _Routed(Exception):
    """Leaves a block once its router has run."""


def _await_device(layer: int, call: Call) -> None:
    """A GPU reports a kernel's bad access only later."""
    try:
        if not call.hidden_states.is_cpu:
            torch.accelerator.synchronize(call.hidden_states.device)
    except RuntimeError as error:
        raise DeviceCrashed(f"crashed the device ({str(error).splitlines()[0]})", layer, len(call)) from error
