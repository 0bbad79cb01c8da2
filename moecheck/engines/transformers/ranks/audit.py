"""The audit among ranks. The leader judges whole layers after the reduction; the others do as it announces."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moecheck.config.recipe import AuditSettings
from moecheck.engines.auditing import AuditReport
from moecheck.engines.transformers.audit.running import AuditRun
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.ranks import group


class WholeLayer(MoeLayer):
    """Its experts are gathered when they are used, since no rank has room for those of every layer."""

    _gather: Callable[[int], Any]

    def __init__(self, shard: MoeLayer, gather: Callable[[int], Any]) -> None:
        vars(self).update(number=shard.number, path=shard.path, block=shard.block, _gather=gather)

    @property
    def experts(self) -> Any:
        return self._gather(self.number)


class LeadingAudit(AuditRun):
    def __init__(self, deployment: Deployment, settings: AuditSettings) -> None:
        super().__init__(deployment, settings, self._call)
        gather = lru_cache(maxsize=1)(self._gather)
        self._whole = cache(lambda shard: WholeLayer(shard, gather))

    def observing(self) -> AbstractContextManager[None]:
        def observe(shard: MoeLayer, *call: Tensor) -> Tensor:
            return self._auditor.observe(self._whole(shard), *call)

        return self._deployment.dispatcher.swapped(entry=observe)

    def follow_up(self, layers: Sequence[MoeLayer]) -> tuple[AuditReport, bool]:
        report, is_undisturbed = super().follow_up([self._whole(shard) for shard in layers])
        group.announce(("done", is_undisturbed))
        return report, is_undisturbed

    def _call(self, layer: MoeLayer, *call: Tensor) -> Tensor:
        group.announce(("call", layer.number, *(part.cpu() for part in call)))
        return self._deployment.dispatcher.call(layer, *call)

    def _gather(self, number: int) -> Any:
        group.announce(("gather", number))
        return _gather(self._deployment, _shard(self._deployment, number))


class FollowingAudit:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def observing(self) -> AbstractContextManager[None]:
        return self._deployment.dispatcher.swapped(entry=lambda *_: self._follow(until="call"))

    def follow_up(self, _layers: Sequence[MoeLayer]) -> tuple[None, bool]:
        return None, self._follow(until="done")

    @torch.no_grad()
    def _follow(self, until: str) -> Any:
        while True:
            verb, subject, *call = group.announce()
            if verb == "gather":
                _gather(self._deployment, _shard(self._deployment, subject))
            elif verb == "call":
                subject = self._call(_shard(self._deployment, subject), call)
            if verb == until:
                return subject

    def _call(self, layer: MoeLayer, call: list[Tensor]) -> Tensor:
        call = [part.to(self._deployment.source.device) for part in call]
        try:
            return self._deployment.dispatcher.call(layer, *call)
        except group.SharedKernelError:  # the leader reports it
            return torch.zeros_like(call[0])


def _shard(deployment: Deployment, number: int) -> MoeLayer:
    return next(layer for layer in deployment.layers if layer.number == number)


def _gather(deployment: Deployment, shard: MoeLayer) -> Any:
    """On the leader, a module with all of the layer's experts."""
    empty, tensors = deployment.whole(shard).experts, shard.experts.state_dict()
    for name, whole in empty.state_dict().items():
        if (part := tensors[name]).shape != whole.shape:
            tensors[name] = part.new_empty(whole.shape) if group.is_leader() else part
            dist.gather(part.contiguous(), list(tensors[name].split(len(part))) if group.is_leader() else None)
    if not group.is_leader():
        return None
    experts = copy.deepcopy(empty).requires_grad_(False)
    experts.load_state_dict(tensors, assign=True)
    return experts
