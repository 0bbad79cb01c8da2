"""What vLLM's CPU build lacks for data and expert parallelism: collectives of uneven sizes, and the expert map.

With WRONG_MAP set, every rank takes the first experts' ids for its own.
"""

import os
from functools import cache

import torch
import torch.distributed as dist


def all_gatherv(self, tensors, dim=0, sizes=None):
    if not isinstance(tensors, torch.Tensor):
        return [all_gatherv(self, tensor, dim, sizes) for tensor in tensors]
    sizes = sizes or [len(tensors)] * self.world_size
    parts = [tensors.new_empty(size, *tensors.shape[1:]) for size in sizes]
    parts[self.rank_in_group].copy_(tensors)
    for rank, part in zip(self.ranks, parts, strict=True):
        dist.broadcast(part, rank, self.cpu_group)
    return torch.cat(parts)


def reduce_scatterv(self, rows, dim=0, sizes=None):
    total = rows.to(torch.float32, copy=True)
    dist.all_reduce(total, group=self.cpu_group)
    return total.split(sizes or len(rows) // self.world_size)[self.rank_in_group].to(rows.dtype)


def reduce_scatterv_into_output(self, rows, output, dim=0, sizes=None):
    return output.copy_(reduce_scatterv(self, rows, dim, sizes))


@cache
def load():
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    for collective in (all_gatherv, reduce_scatterv, reduce_scatterv_into_output):
        setattr(CpuCommunicator, collective.__name__, collective)
    apply = CPUUnquantizedExperts.apply

    def on_local_experts(self, *, topk_ids, topk_weights, expert_map, **others):
        if expert_map is not None:
            local = expert_map[topk_ids.long()]
            if os.environ.get("WRONG_MAP"):
                local = topk_ids.where(topk_ids < (expert_map >= 0).sum(), -1)
            topk_ids, topk_weights = local.clamp(min=0).to(topk_ids.dtype), topk_weights * (local >= 0)
        return apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **others)

    CPUUnquantizedExperts.apply = on_local_experts
