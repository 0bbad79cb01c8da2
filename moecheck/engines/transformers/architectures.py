"""The oracle's router, block and activation for one of transformers' layers."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from moecheck.auditor.architectures import (
    ROUTER_WEIGHTS,
    ROUTERS,
    as_held,
    shared_expert_name,
    take_router,
    take_shared_expert,
)
from moecheck.auditor.model import ACTIVATIONS, Activation, Block, Function
from moecheck.auditor.routers import Router
from moecheck.engines.transformers.layers import MoeLayer, join_gate_up

ACTIVATION_OF_MODULE = {
    "SiLU": "SiLU",
    "SiLUActivation": "SiLU",
    "GELUActivation": "GELU",
    "GELUTanh": "tanh GELU",
    "NewGELUActivation": "tanh GELU",
    "ReLU": "ReLU",
    "ReLUSquaredActivation": "squared ReLU",
}


def knows_router(layer: MoeLayer) -> bool:
    """Some blocks project the rows before the experts, and their routers see other rows than the experts do."""
    weights = [tensor for name, tensor in layer.around_experts().items() if name in ROUTER_WEIGHTS]
    is_listed = layer.experts.config.model_type in ROUTERS
    return is_listed and [tuple(weight.shape) for weight in weights] == [(layer.expert_count, layer.hidden_size)]


def router_and_block(
    layer: MoeLayer, stored: Mapping[str, Tensor], dtype: torch.dtype
) -> tuple[Router | None, Block | None]:
    """`stored` has the block's tensors, but for the routed experts'. A block with any that is not known is None."""
    if not knows_router(layer):
        return None, None
    unused = as_held(layer.experts.config, stored, dtype)
    router, shared = take_router(layer.experts.config, unused, layer.top_k, dtype), None
    if (name := shared_expert_name(unused)) and (function := _function_of(getattr(layer.block, name))):
        shared = take_shared_expert(name, unused, function)
    return router, None if unused else Block(shared=shared)


def activation_of(layer: MoeLayer) -> Activation | None:
    """None: it is not one that the oracle knows."""
    experts, function = layer.experts, _function_of(layer.experts)
    if not experts.has_gate or experts._apply_gate.__name__ == "_default_apply_gate":
        return Activation(function, experts.has_gate) if function else None
    limit = getattr(experts, "limit", getattr(experts, "swiglu_limit", None))
    alpha = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", None))
    if alpha is not None:
        guess = Activation(lambda x: x * (alpha * x).sigmoid(), up_offset=1.0, limit=limit)
    elif function:
        guess = Activation(function, limit=limit)
    else:
        return None
    sample = 8 * torch.randn(4, 2 * layer.width, generator=torch.Generator().manual_seed(0))
    return guess if torch.allclose(guess(sample), borrowed_activation(layer)(sample), rtol=1e-4, atol=1e-4) else None


def is_plain_swiglu(layer: MoeLayer) -> bool:
    experts = layer.experts
    has_usual_gate = experts.has_gate and experts._apply_gate.__name__ == "_default_apply_gate"
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return has_usual_gate and _function_of(experts) is ACTIVATIONS["SiLU"] and not has_norm


def borrowed_activation(layer: MoeLayer) -> Activation:
    experts = layer.experts
    if not experts.has_gate:
        return Activation(experts.act_fn, gated=False)

    def apply_gate(projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=1)
        return experts._apply_gate(join_gate_up(gate, up, layer.is_concatenated))

    return Activation(apply_gate, gated=False)


def post_norm_of(layer: MoeLayer, stored: Mapping[str, Tensor]) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The architecture's own code, on the checkpoint's tensors."""
    if not getattr(layer.experts, "has_post_expert_norm", False):
        return None
    experts = copy.deepcopy(layer.experts)
    experts.load_state_dict(stored, strict=False, assign=True)
    return experts._apply_post_expert_norm


def _function_of(module: nn.Module) -> Function | None:
    return ACTIVATIONS.get(ACTIVATION_OF_MODULE.get(type(getattr(module, "act_fn", None)).__name__, ""))
