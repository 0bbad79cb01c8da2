"""With OWN_OPERATOR set, a vendor's plugin for Qwen3-MoE: it replaces the whole MoE operator.

That takes its kernel from the forward context, where only the model's own steps put it.
"""

import os
from functools import cache

import torch
import torch.nn.functional as F


def dense_experts(rows, first, down, shares):
    """Every expert runs on every row. `shares` [T, E] is zero for those that were not chosen."""
    gate, up = torch.einsum("th,eih->tei", rows.float(), first.float()).chunk(2, dim=2)
    inner = (F.silu(gate) * up).where(shares[:, :, None] != 0, 0) * shares[:, :, None]
    return torch.einsum("tei,ehi->th", inner, down.float()).to(rows.dtype)


@cache
def load():
    if not os.environ.get("OWN_OPERATOR"):
        return
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeDecoderLayer

    @UnquantizedFusedMoEMethod.register_oot
    class DenseMoEMethod(UnquantizedFusedMoEMethod):
        is_monolithic = False

        def process_weights_after_loading(self, layer):
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)

    def operator(runner, hidden_states, router_logits, *_):
        if runner.gate is not None:
            router_logits, _ = runner.gate(hidden_states)
        weights, ids = runner.router.select_experts(hidden_states=hidden_states, router_logits=router_logits)
        shares = torch.zeros_like(router_logits, dtype=torch.float32).scatter(1, ids.long(), weights.float())
        experts = runner.routed_experts
        return get_forward_context().own_kernel(hidden_states, experts.w13_weight, experts.w2_weight, shares)

    forward = Qwen3MoeDecoderLayer.forward

    def with_kernel(*arguments, **named):
        get_forward_context().own_kernel = dense_experts
        return forward(*arguments, **named)

    MoERunner._forward_impl, Qwen3MoeDecoderLayer.forward = operator, with_kernel
