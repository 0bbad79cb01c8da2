"""The oracle's activation, router and block, from a model's spec and one block's tensors. Every engine has them so."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor

from moecheck.architectures.spec import Limit, MoeSpec, of_layer
from moecheck.auditor.coverage import Gap
from moecheck.auditor.functions import rms_normed, soft_capped
from moecheck.auditor.model import ACTIVATIONS, Activation, Block, Matrix, SharedExpert, Transform
from moecheck.auditor.routers import Router
from moecheck.errors import UsageError
from moecheck.formats.activations import ActivationFormat

FUNCTIONS = {
    **dict.fromkeys(("silu", "swish"), ACTIVATIONS["SiLU"]),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), ACTIVATIONS["tanh GELU"]),
    "gelu": ACTIVATIONS["GELU"],
    "relu": ACTIVATIONS["ReLU"],
    "relu2": ACTIVATIONS["squared ReLU"],
}
# A shared expert's matrices.
GATE, UP, DOWN = ("gate_proj", "w1", "linear_gate"), ("up_proj", "w3"), ("down_proj", "w2")
GATE_AND_UP = ("gate_up_proj",)


@dataclass(frozen=True)
class Described:
    """The routed scale is in the router's weights."""

    router: Router | None
    block: Block | None
    expert_norm: Callable[[Tensor, Tensor], Tensor] | None
    gaps: tuple[Gap, ...]


class BlockTensors:
    """A block's tensors but for the routed experts' matrices, by their names in it. It notes which no part took."""

    def __init__(
        self,
        names: Collection[str],
        read: Callable[[str], Tensor],
        inputs_format: Callable[[str], ActivationFormat | None] = lambda name: None,
    ) -> None:
        """`inputs_format` is what a dense matrix's kernel may round its inputs to."""
        self.unused, self._read, self.inputs_format = list(names), read, inputs_format

    def find(self, patterns: Sequence[str]) -> str | None:
        return next((name for pattern in patterns for name in self.unused if fnmatchcase(name, pattern)), None)

    def take(self, patterns: Sequence[str]) -> Tensor | None:
        if (name := self.find(patterns)) is None:
            return None
        self.unused.remove(name)
        return self._read(name)

    def take_linear(self, modules: Sequence[str]) -> tuple[Matrix, ActivationFormat | None] | None:
        if (name := self.find([f"{module}.weight" for module in modules])) is None:
            return None
        weight, bias = self.take([name]), self.take([name.removesuffix("weight") + "bias"])
        assert weight is not None
        return Matrix(weight, bias), self.inputs_format(name)


def activation_of(spec: MoeSpec, layer: int, gated: bool) -> Activation:
    return _activation(spec, of_layer(spec.limit, layer), gated)


def held_dtype(spec: MoeSpec, name: str, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Of one of a block's tensors, in a model that runs in `dtype`."""
    if not tensor.is_floating_point():
        return tensor.dtype
    names = spec.names
    in_fp32 = names.bias + names.expert_norm
    if spec.fp32_router:
        in_fp32 += names.router + names.transposed_router
    return torch.float32 if any(fnmatchcase(name, pattern) for pattern in in_fp32) else dtype


def describe(spec: MoeSpec, layer: int, shape: tuple[int, int], tensors: BlockTensors, dtype: torch.dtype) -> Described:
    """`shape` is the number of routed experts, and the width of their rows."""
    expert_count, width = shape
    _require_enough_experts(spec, layer, expert_count)
    norm_weights = tensors.take(spec.names.expert_norm)
    expert_norm = None if norm_weights is None else partial(_normed_by_expert, norm_weights, spec.norm_eps)
    if spec.unknown_router:
        gap = Gap("router", f"the oracle does not follow it: {spec.unknown_router}", is_known=True, is_whole=True)
        return Described(None, None, expert_norm, (gap,))
    router = _router(spec, layer, tensors, dtype)
    if reason := _problem_of_router(router, expert_count):
        return Described(None, None, expert_norm, (Gap("router", reason, is_known=False, is_whole=True),))
    assert router
    block = _block(spec, layer, tensors)
    if problem := spec.unknown_block or _problem_of_block(spec, block, tensors, router.weight.shape[1] != width):
        gap = Gap("block", f"the oracle does not follow it: {problem}", is_known=True, is_whole=True)
        return Described(router, None, expert_norm, (gap,))
    return Described(router, block, expert_norm, ())


def _require_enough_experts(spec: MoeSpec, layer: int, count: int) -> None:
    way_out = "Correct config.json, or target.architecture."
    if count % spec.groups:
        raise UsageError(f"{count} experts cannot be put into {spec.groups} equal groups. {way_out}")
    if (top_k := spec.top_k_of(layer)) > (choices := count // spec.groups * spec.top_groups):
        raise UsageError(f"top_k is {top_k}, and a token has only {choices} experts to choose from. {way_out}")


def _activation(spec: MoeSpec, limit: Limit, gated: bool) -> Activation:
    assert not isinstance(limit, list)
    function, alpha, cap = FUNCTIONS[spec.activation], spec.alpha, spec.gate_cap
    activation = Activation(function, gated, spec.up_offset, limit or None, spec.limit_after_activation, spec.up_cap)
    if alpha or cap:
        return replace(activation, function=lambda gate: soft_capped(gate, cap) * ((alpha or 1) * gate).sigmoid())
    return activation


def _normed_by_expert(weights: Tensor, eps: float, rows: Tensor, experts: Tensor) -> Tensor:
    return rms_normed(rows, eps) * weights[experts]


def _router(spec: MoeSpec, layer: int, tensors: BlockTensors, dtype: torch.dtype) -> Router | None:
    names = spec.names
    weight = tensors.take(names.router)
    if weight is None and (transposed := tensors.take(names.transposed_router)) is not None:
        weight = transposed.T
    if weight is None or weight.ndim != 2:
        return None
    return Router(
        weight,
        spec.top_k_of(layer),
        spec.scoring,
        spec.renormalize,
        bias=tensors.take(names.bias),
        groups=spec.groups,
        top_groups=spec.top_groups,
        group_top_k=spec.group_top_k,
        scale=spec.routed_scale,
        logit_bias=tensors.take(names.logit_bias),
        dtype=torch.float32 if spec.fp32_logits else dtype,
        chooses_by_logits=spec.chooses_by_logits,
        logit_cap=spec.logit_cap or None,
        jitter=spec.jitter,
        norm_weight=tensors.take(names.router_norm),
        norm_eps=spec.norm_eps,
        expert_scales=tensors.take(names.expert_scales),
        token_table=tensors.take(names.token_table),
    )


def _block(spec: MoeSpec, layer: int, tensors: BlockTensors) -> Block:
    names = spec.names
    return Block(
        shared=_shared_expert(spec, layer, tensors),
        before=_transform(tensors, names.input_norm, names.input_projection, spec.norm_eps),
        after=_transform(tensors, names.output_norm, names.output_projection, spec.norm_eps),
    )


def _transform(tensors: BlockTensors, norm: Sequence[str], projection: Sequence[str], eps: float) -> Transform | None:
    norm_weight, linear = tensors.take(norm), tensors.take_linear(projection)
    if norm_weight is None and linear is None:
        return None
    return Transform(norm_weight, eps, *(linear or (None, None)))


def _shared_expert(spec: MoeSpec, layer: int, tensors: BlockTensors) -> SharedExpert | None:
    def modules(projections: Sequence[str]) -> list[str]:
        return [f"{expert}.{projection}" for expert in spec.names.shared for projection in projections]

    if not tensors.find([f"{module}.weight" for module in modules((*UP, *GATE_AND_UP))]):
        return None
    gate, up, both, down = (tensors.take_linear(modules(names)) for names in (GATE, UP, GATE_AND_UP, DOWN))
    if down is None:
        return None
    first = [linear[0] for linear in (gate, up, both) if linear]
    biases = [matrix.bias for matrix in first if matrix.bias is not None]
    joined = Matrix(torch.cat([matrix.weight for matrix in first]), torch.cat(biases) if biases else None)
    activation = _activation(spec, of_layer(spec.shared_limit, layer), gated=bool(gate or both))
    weight_of_output = tensors.take([f"{module}.weight" for module in spec.names.shared_gate])
    return SharedExpert((joined, down[0]), activation, weight_of_output, quantized_to=down[1])


def _problem_of_router(router: Router | None, expert_count: int) -> str | None:
    if router is None or len(router.weight) != expert_count:
        return f"the checkpoint has no router for {expert_count} experts under a name of its spec's"
    if router.token_table is not None and not router.token_table.is_meta and not router.has_distinct_experts().any():
        return f"its token table gives no token {router.top_k} different experts"
    return None


def _problem_of_block(spec: MoeSpec, block: Block, tensors: BlockTensors, has_latent_experts: bool) -> str | None:
    if tensors.unused and not spec.block_is_layer:
        return f"its spec has no place for {min(tensors.unused)}"
    projections = [transform and transform.projection for transform in (block.before, block.after)]
    if has_latent_experts and not all(projections):
        return "its experts take rows of another width, and its spec names no projections"
    return None
