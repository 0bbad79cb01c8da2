"""Kernels that multiply by packed weights, with torch's own operators. They declare it as a user's kernel does."""

from typing import Any

import torch
from torch import Tensor

from moecheck.engines.transformers.kernels import feed_forward, loop_over_experts

# Both operators load this many values at a time. The one for CPUs does not check, and reads past a row's end.
WIDTH_MULTIPLE = 16
FP8 = torch.float8_e4m3fn


def int8_mm(experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Weight-only int8, on a CPU or a CUDA GPU."""
    return loop_over_experts(experts, hidden_states, topk_ids, topk_weights, _int8_product)


def fp8_grouped_mm(experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """fp8 weights, and fp8 activations with a dynamic scale for each token, on Hopper."""
    count = len(experts.down_proj)
    owners, order = topk_ids.flatten().sort()
    ends = torch.searchsorted(owners, torch.arange(count, device=owners.device), right=True, out_int32=True)

    def multiply(name: str, rows: Tensor) -> Tensor:
        packed, rows = experts.packed[name], rows.float()
        scale = rows.abs().amax(dim=1).clamp(min=1e-30) / torch.finfo(FP8).max
        values = (rows / scale[:, None]).to(FP8)
        product = torch._scaled_grouped_mm(
            values, packed.weight.mT, scale, packed.scale[..., 0], offs=ends, out_dtype=torch.bfloat16
        )
        return product.float()

    parts = feed_forward(experts, hidden_states[order // topk_ids.shape[1]], owners.clamp(max=count - 1), multiply)
    # Rows past the last group belong to other ranks, and the operator leaves them unwritten.
    parts = parts.masked_fill((owners >= count)[:, None], 0)[order.argsort()]
    return (parts.unflatten(0, topk_ids.shape) * topk_weights[:, :, None]).sum(dim=1).to(hidden_states.dtype)


def _int8_product(experts: Any, name: str, expert: int, rows: Tensor) -> Tensor:
    packed = experts.packed[name]
    weight, scale = packed.weight[expert], packed.scale[expert, :, 0]
    # The operator takes scales in the rows' dtype, and rounding them has a bias. So they are applied afterwards, to a
    # product that fp16 could not hold.
    wide = rows.float() if rows.dtype == torch.float16 else rows.contiguous()
    return (torch._weight_int8pack_mm(wide, weight, wide.new_ones(len(weight))) * scale).to(rows.dtype)


vars(int8_mm).update(quant="int8")
vars(fp8_grouped_mm).update(quant="fp8", activations="fp8")
