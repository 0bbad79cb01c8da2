"""The oracle and the router with each of the mistakes that kernels are known to make."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.auditor.model import ACTIVATIONS, Activation, Expert, Matrix, StoredLayer
from moecheck.auditor.oracle import FIRST, SECOND, Oracle
from moecheck.auditor.protocol import Call
from moecheck.auditor.rounding import dtype_name
from moecheck.auditor.routers import Router
from moecheck.causes import Cause

Mistake = tuple[Cause, str, Oracle]
MATRIX_NAMES = {FIRST: "first", SECOND: "second"}
TILE_SIZES = (8, 16, 32, 64, 128, 256, 512)


def mistaken_scales(oracle: Oracle, stored: StoredLayer) -> Iterator[Mistake]:
    if oracle.read_expert(0)[FIRST].global_scale is None:
        return
    if stored.gated:
        yield Cause.WRONG_SCALES, "up runs with the gate's global scale", _rescaled(oracle, lambda scale: scale[0])
        yield Cause.WRONG_SCALES, "gate runs with up's global scale", _rescaled(oracle, lambda scale: scale[-1])
    dropped = oracle.with_experts(lambda first, second: (_with_global_scale(first, 1), _with_global_scale(second, 1)))
    yield Cause.GLOBAL_SCALE_DROPPED, "the weights are not divided by it", dropped


def mistaken_formulas(oracle: Oracle, stored: StoredLayer) -> Iterator[Mistake]:
    if stored.gated:
        yield Cause.GATE_UP_SWAPPED, "the activation is applied to up", with_projection(oracle, swap_halves)
        for confusion in (as_if_interleaved, as_if_concatenated):
            yield Cause.WRONG_LAYOUT, "interleaved and concatenated are confused", with_projection(oracle, confusion)
    yield from _dropped_biases(oracle)
    yield from _other_activations(oracle, stored)
    yield from _dropped_tails(oracle)


def with_clamped_gate(oracle: Oracle, bound: float) -> Oracle:
    return replace(oracle, activation=replace(oracle.activation, limit=bound))


def with_saturation(oracle: Oracle, bound: float) -> Oracle:
    """Of the second product's inputs."""
    return replace(
        oracle, activation=Activation(lambda rows: oracle.activation(rows).clamp(-bound, bound), gated=False)
    )


def rounded_biases(router: Router) -> Iterator[tuple[str, Router]]:
    """None that changes nothing: a checkpoint may have its bias in 16 bits."""
    if router.bias is None:
        return
    for dtype in (torch.bfloat16, torch.float16):
        rounded = router.bias.to(dtype).float()
        if not torch.equal(rounded, router.bias.float()):
            yield f"the scores' bias is rounded to {dtype_name(dtype)}", replace(router, bias=rounded)


def mistaken_routers(router: Router) -> Iterator[tuple[str, Router]]:
    for scoring in ("softmax", "sigmoid"):
        if scoring != router.scoring:
            yield f"it scores with {scoring}, not {router.scoring}", replace(router, scoring=scoring)
    if router.jitter is not None:
        yield "it renormalises the top scores, as Mixtral does", replace(router, jitter=None)
    if router.expert_scales is not None:
        yield "the experts' own scales are dropped", replace(router, expert_scales=None)
    if router.token_table is not None:
        yield "it takes the top scores, and not the token's experts", replace(router, token_table=None)
    how = "are not" if router.renormalize else "are"
    yield f"the weights {how} renormalised", replace(router, renormalize=not router.renormalize)
    if router.scale != 1:
        yield f"the routed scale of {router.scale:g} is dropped", replace(router, scale=1.0)
        yield f"the routed scale of {router.scale:g} is applied twice", replace(router, scale=router.scale**2)
    if router.bias is not None:
        yield "the scores' bias is not added", replace(router, bias=None)
    if router.top_groups < router.groups:
        yield "experts are chosen from all groups", replace(router, top_groups=router.groups)
        yield "groups are scored another way", replace(router, group_top_k=3 - router.group_top_k)


def other_scoring(router: Router) -> Router:
    return replace(router, scoring="sigmoid" if router.scoring == "softmax" else "softmax")


def with_projection(oracle: Oracle, change: Callable[[Tensor], Tensor]) -> Oracle:
    """`change` is applied to the first product."""
    return replace(oracle, activation=Activation(lambda rows: oracle.activation(change(rows)), gated=False))


def swap_halves(projected: Tensor) -> Tensor:
    return projected.roll(projected.shape[1] // 2, dims=1)


def as_if_interleaved(projected: Tensor) -> Tensor:
    return torch.cat([projected[:, 0::2], projected[:, 1::2]], dim=1)


def as_if_concatenated(projected: Tensor) -> Tensor:
    return torch.stack(projected.chunk(2, dim=1), dim=2).flatten(1)


def each_slot(call: Call) -> Call:
    """T * K rows of one slot each."""
    hidden_states = call.hidden_states.repeat_interleave(call.topk_ids.shape[1], dim=0)
    return Call(hidden_states, call.topk_ids.reshape(-1, 1), call.topk_weights.reshape(-1, 1))


def weight_on_input(call: Call) -> Call:
    """As `each_slot`, with each weight applied to its expert's input."""
    slots = each_slot(call)
    hidden_states = (slots.hidden_states * slots.topk_weights).to(call.hidden_states.dtype)
    return Call(hidden_states, slots.topk_ids, (slots.topk_weights != 0).to(slots.topk_weights.dtype))


def _other_activations(oracle: Oracle, stored: StoredLayer) -> Iterator[Mistake]:
    right = stored.activation
    variants = {}
    if right.limit is not None:
        variants[f"the clamp at {right.limit:g} is missing"] = replace(right, limit=None)
        place = "before" if right.limits_function else "after"
        variants[f"it clamps {place} the activation"] = replace(right, limits_function=not right.limits_function)
    if right.up_cap:
        variants[f"the cap of {right.up_cap:g} on up is missing"] = replace(right, up_cap=None)
    for name, function in ACTIVATIONS.items():
        variants[f"it computes {name}"] = replace(right, function=function)
        if right.up_offset or right.saturates:
            variants[f"it computes a plain {name} gate"] = Activation(function, right.gated)
    for detail, activation in variants.items():
        yield Cause.WRONG_ACTIVATION, detail, replace(oracle, activation=activation)


def _dropped_biases(oracle: Oracle) -> Iterator[Mistake]:
    if oracle.read_expert(0)[FIRST].bias is None:
        return
    one_dropped = [_with_matrix(oracle, stage, _without_bias) for stage in (FIRST, SECOND)]
    yield Cause.BIAS_DROPPED, "the experts' biases are not added", _with_matrix(one_dropped[0], SECOND, _without_bias)
    for name, mistaken in zip(MATRIX_NAMES.values(), one_dropped, strict=True):
        yield Cause.BIAS_DROPPED, f"the {name} matrix's bias is not added", mistaken


def _dropped_tails(oracle: Oracle) -> Iterator[Mistake]:
    """A loop over whole tiles that leaves out the ragged rest, or the last tile."""
    for stage, name in MATRIX_NAMES.items():
        width = oracle.read_expert(0)[stage].weight.shape[1]
        for kept in sorted({(width - 1) // tile * tile for tile in (1, *TILE_SIZES)} - {0}):
            detail = f"the last {width - kept} of the {name} matrix's {width} inputs are never added"
            yield Cause.INPUTS_DROPPED, detail, _with_matrix(oracle, stage, _cut_after(kept))


def _cut_after(kept: int) -> Callable[[Matrix], Matrix]:
    def cut(matrix: Matrix) -> Matrix:
        weight = matrix.weight.clone()
        weight[:, kept:] = 0
        return replace(matrix, weight=weight)

    return cut


def _without_bias(matrix: Matrix) -> Matrix:
    return replace(matrix, bias=None)


def _with_matrix(oracle: Oracle, stage: int, change: Callable[[Matrix], Matrix]) -> Oracle:
    def changed(first: Matrix, second: Matrix) -> Expert:
        return (change(first), second) if stage == FIRST else (first, change(second))

    return oracle.with_experts(changed)


def _rescaled(oracle: Oracle, choose: Callable[[Tensor], Tensor]) -> Oracle:
    def change(matrix: Matrix) -> Matrix:
        return matrix if matrix.global_scale is None else _with_global_scale(matrix, choose(matrix.global_scale))

    return _with_matrix(oracle, FIRST, change)


def _with_global_scale(matrix: Matrix, scale: Tensor | float) -> Matrix:
    if matrix.global_scale is None:
        return matrix
    return replace(matrix, weight=matrix.weight * (matrix.global_scale / scale)[:, None])


def misapplied_routed_scale(stored: StoredLayer, factor: float) -> str | None:
    """In words, if that explains a factor on all routed experts."""
    scale = stored.routed_scale
    for expected, how in ((scale, "applied twice"), (1 / scale, "dropped")):
        if scale != 1 and abs(factor / expected - 1) < 0.02:
            return f"as when the routed scale of {scale:g} is {how}"
    return None


def repeated_reduction(factor: float) -> str | None:
    """In words, if that explains a factor on a whole output."""
    ranks = next((count for count in (2, 4, 8, 16) if abs(factor / count - 1) < 0.01), None)
    return f"as after one all-reduce too many over {ranks} ranks" if ranks else None
