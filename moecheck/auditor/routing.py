"""The audit of a layer's router: which experts each token gets, and with which weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.auditor.judge import is_misrouted, judge_routing
from moecheck.auditor.mistakes import mistaken_routers, rounded_biases
from moecheck.auditor.protocol import Call, EngineLayer, join_by_rank
from moecheck.auditor.report import Deviation
from moecheck.auditor.rounding import dtype_name
from moecheck.auditor.routers import Router
from moecheck.causes import Cause


def route(layer: EngineLayer, rows: Tensor, counts: Sequence[int]) -> list[Call]:
    """Each rank's routing, or one if they agree, or none if it is out of sight. Each call takes the next `rows`.

    If only the experts are in sight, the weights are [T, 0].
    """
    rows, routings = rows[torch.arange(sum(counts)) % len(rows)], []
    for hidden_states in rows.split(list(counts)):
        if (routing := _routing(layer, hidden_states.clone())) is None:
            return []
        routings.append(routing)
    topk_ids, topk_weights = map(join_by_rank, zip(*routings, strict=True))
    ranks = max(len(topk_ids), len(topk_weights))
    return [Call(rows, topk_ids[rank % len(topk_ids)], topk_weights[rank % len(topk_weights)]) for rank in range(ranks)]


def audit_router(layer: EngineLayer, router: Router, by_rank: Sequence[Call], counts: Sequence[int]) -> list[Deviation]:
    """`by_rank` is what `route` gave for these counts."""
    failing_ranks = [rank for rank, routed in enumerate(by_rank) if is_misrouted(router, routed).any()]
    if not failing_ranks:
        return []
    routed = by_rank[failing_ranks[0]]
    wrong_choice, wrong_weights = judge_routing(router, routed)
    wrong = wrong_choice | wrong_weights
    cause, detail = _explain(router, routed[wrong])
    what = "go to other experts" if wrong_choice.any() else "get other weights"
    share = (wrong_choice if wrong_choice.any() else wrong_weights).float().mean()
    detail = f"{detail}{share:.2%} of tokens {what} than a near-tie in {dtype_name(router.logits_dtype)} explains"
    deviation = Deviation(layer.spec.number, "router", cause, detail)

    again = route(layer, routed.hidden_states[wrong], counts) or by_rank
    is_wrong = torch.stack([is_misrouted(router, each) for each in again]).any(dim=0).split(list(counts))
    failing_counts = [count for count, part in zip(counts, is_wrong, strict=True) if part.any()]
    if len(failing_counts) < len(counts):
        deviation.token_counts = failing_counts
    if len(failing_ranks) < len(by_rank):
        copies = layer.spec.copies or range(len(by_rank))
        deviation.ranks = [int(copies[rank]) for rank in failing_ranks]
    return [deviation]


def held_router(router: Router, dtype: torch.dtype, routed: Call) -> Router:
    """Of a checkpoint that is cast as a whole, engines differ in whether they cast the router's weight too."""
    rounded = replace(router, weight=router.weight.to(dtype))
    if torch.equal(rounded.weight.float(), router.weight.float()):
        return router
    return min((router, rounded), key=lambda one: int(is_misrouted(one, routed).sum()))


def router_gain(router: Router, routed: Call) -> float:
    """The typical factor between the engine's weights and the right ones."""
    topk_ids = routed.topk_ids.long().clamp(0, len(router.weight) - 1)
    expected = router.weights(router.logits(routed.hidden_states), topk_ids)
    return float((routed.topk_weights.float().sum(dim=1) / expected.sum(dim=1)).nanmedian())


def _routing(layer: EngineLayer, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
    if not layer.spec.shows_choice:
        return layer.run_router(hidden_states)
    if (topk_ids := layer.run_choice(hidden_states)) is None:
        return None
    return topk_ids, hidden_states.new_empty(len(hidden_states), 0)


def _explain(router: Router, routed: Call) -> tuple[Cause, str]:
    def fits(other: Router) -> bool:
        return not is_misrouted(other, routed).any()

    if not routed.topk_weights.isfinite().all():
        return Cause.NON_FINITE, "its weights hold NaN or infinity; "
    for detail, other in rounded_biases(router):
        if fits(other):
            return Cause.ROUTER_LOW_PRECISION, f"{detail}: "
    if router.dtype == torch.float32 and fits(replace(router, dtype=torch.bfloat16)):
        return Cause.ROUTER_LOW_PRECISION, "the model states fp32, and this is as in 16 bits: "
    mistakes = list(mistaken_routers(router))
    if routed.topk_weights.shape[1] == router.top_k:
        gain = router_gain(router, routed)
        mistakes.append((f"its weights count x{gain:.3g}", replace(router, scale=router.scale * gain)))
    return Cause.WRONG_ROUTING, next((f"{detail}: " for detail, other in mistakes if fits(other)), "")
