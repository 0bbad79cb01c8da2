"""Tiny models with many experts and a few huge channels, as trained models have. Plain ones hide false alarms."""

import tiny
import torch
from transformers import AutoModelForCausalLM

from moecheck.engines.transformers.layers import find_moe_layers

MANY_EXPERTS = {
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    "deepseek_v3": {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8},
    "gpt_oss": {"num_local_experts": 128, "num_experts_per_tok": 4},
    "qwen2_moe": {"num_experts": 128, "num_experts_per_tok": 4},
    "mixtral": {"num_local_experts": 128, "num_experts_per_tok": 2},
}
KINDS = ("none", "inputs", "neurons", "outputs")


@torch.no_grad()
def save(architecture, folder, kind, **overrides):
    """One MoE layer. Three input channels, each expert's own two neurons, or three output channels are enlarged."""
    layers = 2 if architecture == "deepseek_v3" else 1
    tiny.save(architecture, folder, **{"num_hidden_layers": layers, **MANY_EXPERTS[architecture], **overrides})
    model = AutoModelForCausalLM.from_pretrained(folder)
    (layer,) = find_moe_layers(model)
    matrices = layer.projections()
    for name in ("gate", "up"):  # pre-activations of the same size at any width
        matrices[name].mul_((64 / layer.hidden_size) ** 0.5)
    if kind == "inputs":
        model.model.layers[-1].post_attention_layernorm.weight[[5, 6, 50]] *= 100
        for matrix in (matrices["gate"], matrices["up"], layer.router.weight):
            matrix[..., [5, 6, 50]] /= 30
    elif kind == "neurons":
        for expert, up in enumerate(matrices["up"]):
            up[[expert % layer.width, (3 * expert + 1) % layer.width]] *= 1000
    elif kind == "outputs":
        matrices["down"][:, [3, 20, 41]] *= 100
    model.save_pretrained(folder)
    return folder
