"""The block around the routed experts: the router, the routed scale and the shared expert."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.auditor.calls import CallMaker
from moecheck.auditor.mistakes import misapplied_routed_scale, mistaken_routers, repeated_reduction, rounded_biases
from moecheck.auditor.model import Block, StoredLayer
from moecheck.auditor.oracle import shared_output
from moecheck.auditor.protocol import Call, EngineLayer
from moecheck.auditor.report import Deviation
from moecheck.auditor.rounding import dtype_name
from moecheck.auditor.routers import Router
from moecheck.auditor.systematic import MedianTest
from moecheck.auditor.tolerance import ACTIVATION_FLOORS, DTYPE_FLOORS, MEANS
from moecheck.auditor.trial import Bench
from moecheck.causes import Cause
from moecheck.formats.activations import ActivationFormat

MIN_WEIGHT_ERROR = 1e-4
BLOCK_COUNTS = (1, 36)
SHARED_EXPERT_COUNTS = (3, 300)  # engines overlap a shared expert with the routed ones only in small calls
ROW_MULTIPLE = 8  # one row of a shared expert can be ill-conditioned, so it fails alone only far past the limit


def route(layer: EngineLayer, rows: Tensor, counts: Sequence[int]) -> Call | None:
    """`rows` are hidden states, of which each call takes the next ones. None: the routing is out of sight.

    If only the experts are in sight, the weights are [T, 0].
    """
    calls = []
    for hidden_states in rows[torch.arange(sum(counts)) % len(rows)].split(list(counts)):
        if (routing := _routing(layer, hidden_states.clone())) is None:
            return None
        calls.append(Call(hidden_states, *routing))
    return Call.join(calls)


def audit_router(layer: EngineLayer, router: Router, routed: Call, counts: Sequence[int]) -> list[Deviation]:
    """`routed` is what `route` gave for these counts."""
    wrong_choice, wrong_weights = _judge_routing(router, routed)
    wrong = wrong_choice | wrong_weights
    if not wrong.any():
        return []
    cause, detail = _explain_routing(router, routed[wrong])
    what = "go to other experts" if wrong_choice.any() else "get other weights"
    share = (wrong_choice if wrong_choice.any() else wrong_weights).float().mean()
    detail = f"{detail}{share:.2%} of tokens {what} than a near-tie in {dtype_name(router.logits_dtype)} explains"
    again = route(layer, routed.hidden_states[wrong], counts) or routed
    is_wrong = is_misrouted(router, again).split(list(counts))
    failing = [count for count, part in zip(counts, is_wrong, strict=True) if part.any()]
    token_counts = [] if len(failing) == len(counts) else failing
    return [Deviation(layer.spec.number, "router", cause, detail, token_counts=token_counts)]


def held_router(router: Router, dtype: torch.dtype, routed: Call) -> Router:
    """Of a checkpoint that is cast as a whole, engines differ in whether they cast the router's weight too."""
    rounded = replace(router, weight=router.weight.to(dtype))
    if torch.equal(rounded.weight.float(), router.weight.float()):
        return router
    return min((router, rounded), key=lambda one: int(is_misrouted(one, routed).sum()))


def audit_block(bench: Bench, maker: CallMaker, router: Router, block: Block) -> list[Deviation] | None:
    """Judges the block's output less the kernel's own on the same rows, so that the experts' rounding drops out.

    None: no row could be judged.
    """
    counts = [*BLOCK_COUNTS, *(SHARED_EXPERT_COUNTS if block.shared else ())]
    parts = [_run_block(bench, maker, router, min(count, bench.max_tokens or count)) for count in counts]
    hidden_states, output, routed, is_clear = (torch.cat(part) for part in zip(*parts, strict=True))
    shared = shared_output(block.shared, hidden_states) if block.shared else torch.zeros_like(output)
    usable = is_clear & routed.isfinite().all(dim=1) & shared.isfinite().all(dim=1)
    if not usable.any():
        return None
    sizes = torch.tensor([len(part[0]) for part in parts], device=usable.device)
    output, routed, shared = output[usable], routed[usable] * block.routed_scale, shared[usable]

    # A loader may dequantize a shared expert in bf16.
    floors = DTYPE_FLOORS[torch.bfloat16] if block.shared and maker.stored.weight_format else bench.tolerance.floors
    metric, limit = bench.tolerance.metric, max(floors.row, bench.tolerance.row_limit)
    size = torch.maximum(metric.norm(routed), metric.norm(shared))
    if block.shared and (quant_format := block.shared.quantized_to):
        # Its kernels are the engine's dense ones, which do not show themselves: only their noise's size is known.
        rounded = shared_output(block.shared, hidden_states[usable], partial(_quantized_linear, quant_format))
        limit = max(limit, MEANS * float(metric.errors(rounded - shared, size).median()))
        floors = ACTIVATION_FLOORS[quant_format.bits]
    difference = (output - routed - shared).nan_to_num(1e15, 1e15, 1e15)
    errors = metric.errors(difference, size)
    by_count = sizes.repeat_interleave(sizes)[usable]
    failing = [count for count in by_count.unique().tolist() if _is_wrong(errors[by_count == count], limit)]
    terms = torch.stack([routed, shared], dim=2) * metric.column_weights[:, None]
    offsets = (torch.linalg.pinv(terms) @ (difference * metric.column_weights)[:, :, None])[:, :, 0]  # [T, 2]
    is_scaled = MedianTest(offsets, max(floors.gain, bench.tolerance.floors.gain)).is_wrong
    # A term far smaller than the other is partly lost when their sum is rounded, which looks like a factor.
    shares = (terms.norm(dim=1) / metric.norm(routed + shared)[:, None]).nanmedian(dim=0).values
    is_scaled &= offsets.median(dim=0).values.abs() * shares > torch.finfo(bench.layer.spec.dtype).eps / 4
    if not (failing or is_scaled.any()):
        return []

    rows = torch.isin(by_count, by_count.new_tensor(failing)) if failing else usable[usable]
    cause, detail = _explain_block(maker.stored, terms[rows], difference[rows] * metric.column_weights, offsets[rows])
    is_confined = not rows.all() and errors[~rows].median() < errors[rows].median() / 4
    token_counts = failing if is_confined else []
    error = float(errors.max()) if failing else None
    return [Deviation(bench.layer.spec.number, "block", cause, detail, error, limit, token_counts=token_counts)]


def is_misrouted(router: Router, routed: Call) -> Tensor:
    return torch.logical_or(*_judge_routing(router, routed))


def _routing(layer: EngineLayer, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
    if not layer.spec.shows_choice:
        return layer.run_router(hidden_states)
    if (topk_ids := layer.run_choice(hidden_states)) is None:
        return None
    return topk_ids, hidden_states.new_empty(len(topk_ids), 0)


def _judge_routing(router: Router, routed: Call) -> tuple[Tensor, Tensor]:
    """[T] twice: the rows with the wrong experts, and those with the wrong weights for the experts that they have."""
    if routed.topk_ids.shape[1] != router.top_k:
        return (routed.topk_ids.new_ones(len(routed), dtype=torch.bool),) * 2
    logits, error = router.logits(routed.hidden_states), router.logit_error(routed.hidden_states)
    topk_ids = routed.topk_ids.long().clamp(0, logits.shape[1] - 1)
    wrong_choice = ~router.could_choose(logits, error, topk_ids) | (topk_ids != routed.topk_ids).any(dim=1)
    if not routed.topk_weights.numel():
        return wrong_choice, torch.zeros_like(wrong_choice)
    rounding = 2 * max(torch.finfo(dtype).eps for dtype in (router.dtype, routed.topk_weights.dtype))
    limit = (2 * error.gather(1, topk_ids).amax(dim=1, keepdim=True)).expm1() + max(rounding, MIN_WEIGHT_ERROR)
    expected = router.weights(logits, topk_ids)
    is_near = (routed.topk_weights - expected).abs() <= limit * expected + 1e-6 * expected.amax(dim=1, keepdim=True)
    return wrong_choice, ~is_near.all(dim=1)


def _explain_routing(router: Router, routed: Call) -> tuple[Cause, str]:
    def fits(other: Router) -> bool:
        return not is_misrouted(other, routed).any()

    if not routed.topk_weights.isfinite().all():
        return Cause.NON_FINITE, "its weights hold NaN or infinity; "
    for detail, other in rounded_biases(router):
        if fits(other):
            return Cause.ROUTER_LOW_PRECISION, f"{detail}: "
    if router.dtype == torch.float32 and fits(replace(router, dtype=torch.bfloat16)):
        return Cause.ROUTER_LOW_PRECISION, "the model states fp32, and this is as in 16 bits: "
    return Cause.WRONG_ROUTING, next((f"{detail}: " for detail, other in mistaken_routers(router) if fits(other)), "")


def _run_block(bench: Bench, maker: CallMaker, router: Router, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows, the block's output, the routed experts' output, and which rows are sure to be routed alike in both."""
    layer, hidden_states = bench.layer, maker.draw(count).call.hidden_states
    logits, routing = router.logits(hidden_states), layer.run_router(hidden_states.clone())
    topk_ids, topk_weights = routing or router.route(logits)
    is_clear = topk_ids.new_ones(count, dtype=torch.bool)
    if routing is None or layer.spec.takes_logits:
        is_clear = router.must_choose(logits, router.logit_error(hidden_states), topk_ids, topk_ids)
    given_logits = logits.to(router.logits_dtype) if layer.spec.takes_logits else None
    routed, violation = bench.caller.call(layer, Call(hidden_states, topk_ids, topk_weights, given_logits))
    return hidden_states, layer.run_block(hidden_states.clone()).float(), routed, is_clear & (violation is None)


def _quantized_linear(quant_format: ActivationFormat, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = quant_format.round_trip(weight) if quant_format.bits == 8 else weight
    return F.linear(quant_format.round_trip(rows), weight, bias)


def _is_wrong(errors: Tensor, limit: float) -> bool:
    return bool(errors.max() > ROW_MULTIPLE * limit or (len(errors) > 2 and errors.median() > limit))


def _explain_block(stored: StoredLayer, terms: Tensor, difference: Tensor, offsets: Tensor) -> tuple[Cause, str]:
    medians = offsets.median(dim=0).values
    contributions = (terms * medians).norm(dim=1).median(dim=0).values
    is_factor = (difference - terms @ medians).norm(dim=1).median() < 0.7 * difference.norm(dim=1).median()
    routed_factor, shared_factor = (1 + medians).tolist()
    if not is_factor and stored.block and stored.block.shared:
        return Cause.SHARED_EXPERT, "the output is not the routed experts' plus the shared expert's"
    if not is_factor:
        return Cause.UNEXPLAINED, "the output is not that of the routed experts"
    if contributions[1] > 3 * contributions[0]:
        return Cause.SHARED_EXPERT, f"it counts x{round(shared_factor, 3) + 0:g}"
    detail = f"the routed experts count x{routed_factor:.3g}"
    mistake = misapplied_routed_scale(stored, routed_factor) or repeated_reduction(routed_factor)
    if contributions[0] < 3 * contributions[1]:
        detail += f", and the shared expert x{shared_factor:.3g}"
        mistake = repeated_reduction(routed_factor) if abs(shared_factor - routed_factor) < 0.1 else None
    return Cause.ROUTED_SCALE, f"{detail}, {mistake}" if mistake else detail
