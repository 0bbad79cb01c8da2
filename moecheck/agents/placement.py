"""Under load balancing an expert has replicas, and kernels know only those, as physical experts.

`physical_ids` [E, R] has each expert's, and -1 after its last. Other ids stay as they are: padding, and shared experts.
"""

import torch
from torch import Tensor


def physical_ids_of(experts: Tensor) -> Tensor:
    """From the expert that each physical one is."""
    physical_ids = experts.argsort(stable=True).split(experts.bincount().tolist())
    return torch.nn.utils.rnn.pad_sequence(list(physical_ids), batch_first=True, padding_value=-1)


def to_physical(topk_ids: Tensor, physical_ids: Tensor, replica: int) -> Tensor:
    """An expert with fewer replicas goes round them."""
    counts = (physical_ids >= 0).sum(dim=1, keepdim=True).clamp(min=1)
    return _looked_up(topk_ids, physical_ids.gather(1, replica % counts)[:, 0])


def to_logical(topk_ids: Tensor, physical_ids: Tensor) -> Tensor:
    experts, places = (physical_ids >= 0).nonzero(as_tuple=True)
    table = experts.new_full([int(physical_ids.max()) + 1], -1)
    table[physical_ids[experts, places].long()] = experts
    return _looked_up(topk_ids, table)


def _looked_up(topk_ids: Tensor, table: Tensor) -> Tensor:
    ids = topk_ids.long()
    is_routed = (ids >= 0) & (ids < len(table))
    found = table.to(ids)[ids.clamp(0, len(table) - 1)]
    return torch.where(is_routed, found, ids).to(topk_ids.dtype)
