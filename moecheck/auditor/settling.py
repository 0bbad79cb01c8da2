"""Choices that a checkpoint leaves to its engine: how the weights are converted, and where the routed scale goes.

Each is found by a small call, among ways that are all correct. A layer that fits none is given the usual way, and
then fails its audit.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.auditor.calls import MAX_CALL, OFF_LOGIT, ON_LOGIT, as_routed, as_routers_rows
from moecheck.auditor.judge import is_misrouted
from moecheck.auditor.mistakes import mistaken_routers, rounded_biases
from moecheck.auditor.model import Expert, StoredLayer
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.protocol import Call, DeviceCrashed, EngineLayer, LayerSpec, by_rank
from moecheck.auditor.rounding import Random
from moecheck.auditor.routers import Router
from moecheck.auditor.routing import router_gain
from moecheck.auditor.tolerance import Metric
from moecheck.errors import KernelError

ROWS, EXPERTS = 64, 16  # so that a few experts do not decide: they may be faulty, or alike in two conversions
ROUTER_ROWS = 64
CLEARLY_NEARER = 0.99
MAX_LOG_RATIO = 0.5  # of one row's two errors, as far as it counts
ROWS_FOR_TIES = 16  # of each expert

Reader = Callable[[int], Expert]
Readers = Mapping[str, Sequence[Reader]]  # each conversion's variants, by its words


@dataclass(frozen=True)
class Settled:
    stored: StoredLayer
    conversion: str
    kernel_scale: float = 1.0  # the routed scale, if the kernel applies it. The audit takes it as the block's


def settle(
    layer: EngineLayer,
    stored: StoredLayer,
    readers: Readers,
    stated_scale: float,
    may_round_logits: bool,
) -> Settled:
    """`stated_scale` is the config's routed scale."""
    spec, random = layer.spec, Random(0, layer.spec.device)
    real = [real.call.hidden_states for real in layer.real_calls()]
    rows = torch.cat([*real, random.normal(ROUTER_ROWS, spec.hidden_size).to(spec.dtype)])
    rows = rows[rows.isfinite().all(dim=1) & rows.any(dim=1)][: min(ROUTER_ROWS, spec.max_tokens or ROUTER_ROWS)]
    router = stored.router and replace(stored.router, scale=1.0)
    conversion, gain = next(iter(readers)), 1.0
    if len(readers) > 1 or stated_scale != 1:
        conversion, gain = _nearest(layer, replace(stored, router=router), readers, rows[:ROWS])
    read_expert = _breaking_ties_alike(layer, replace(stored, router=router), readers[conversion], rows, gain)
    is_in_kernel = is_nearer(gain, stated_scale)
    is_in_router = is_in_kernel and spec.takes_logits
    rows = as_routers_rows(rows, stored, random)
    if router and (routing := layer.run_router(rows)):
        routed = Call(rows, by_rank(routing[0])[0], by_rank(routing[1])[0])
        is_in_router = is_nearer(router_gain(router, routed), stated_scale)
        if may_round_logits:
            router = _with_logits_as_run(replace(router, scale=stated_scale if is_in_router else 1.0), routed)
    elif router and may_round_logits:
        router = replace(router, coarser_logits=spec.dtype)
    stored = replace(
        stored,
        read_expert=read_expert,
        router=router and replace(router, scale=stated_scale if is_in_router else 1.0),
        block=stored.block and replace(stored.block, routed_scale=1.0 if is_in_router else stated_scale),
    )
    return Settled(stored, conversion, stated_scale if is_in_kernel and not is_in_router else 1.0)


def lone_experts(layer: EngineLayer, hidden_states: Tensor, experts: Tensor) -> Call:
    """Each row weights one of these experts alone. If the kernel takes logits, `as_routed` must follow."""
    spec = layer.spec
    leads = experts[torch.arange(len(hidden_states)) % len(experts)]
    topk_ids = (leads[:, None] + torch.arange(spec.top_k, device=spec.device)) % spec.expert_count
    topk_weights = torch.zeros_like(topk_ids, dtype=torch.float32)
    topk_weights[:, 0] = 1
    if not spec.takes_logits:
        return Call(hidden_states, topk_ids, topk_weights)
    logits = topk_weights.new_full((len(leads), spec.expert_count), 2 * OFF_LOGIT)
    logits = logits.scatter(1, topk_ids, OFF_LOGIT).scatter(1, topk_ids[:, :1], ON_LOGIT)
    return Call(hidden_states, topk_ids, topk_weights, logits)


def _nearest(layer: EngineLayer, stored: StoredLayer, readers: Readers, rows: Tensor) -> tuple[str, float]:
    spec = layer.spec
    experts = torch.linspace(0, spec.expert_count - 1, EXPERTS, device=spec.device).long()
    call = as_routed(lone_experts(layer, rows, experts), stored)[0]
    if (output := _output(layer, call)) is None:
        return next(iter(readers)), 1.0
    return nearest_conversion(spec, stored, readers, call, output)


def nearest_conversion(
    spec: LayerSpec, stored: StoredLayer, readers: Readers, call: Call, output: Tensor
) -> tuple[str, float]:
    """The conversion that fits the kernel's output best, and the factor between the two."""
    nearest, least = (next(iter(readers)), 1.0), None
    for words, (read_expert, *_) in readers.items():
        expected, squares = Oracle.of(replace(stored, read_expert=read_expert), spec.expert_count)(call)
        metric = Metric(squares)
        gain = metric.gains(output, expected).nanmedian()
        left = metric.errors(output / gain - expected, metric.norm(expected))
        if least is None or _is_clearly_less(left, least):
            nearest, least = (words, float(gain.nan_to_num(1))), left
    return nearest


def _is_clearly_less(errors: Tensor, others: Tensor) -> bool:
    """Row by row, since rows differ far more from each other than two conversions do."""
    log_ratios = (errors / others).log().nan_to_num(0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return bool(log_ratios.mean() < math.log(CLEARLY_NEARER))


def _breaking_ties_alike(
    layer: EngineLayer, stored: StoredLayer, variants: Sequence[Reader], rows: Tensor, gain: float
) -> Reader:
    """The variant that fits best. Every expert is asked, since only a few may have ties."""
    if len(variants) == 1:
        return variants[0]
    count, device = layer.spec.expert_count, layer.spec.device
    rows = rows[torch.arange(ROWS_FOR_TIES, device=device) % len(rows)].repeat_interleave(count, dim=0)
    call = as_routed(lone_experts(layer, rows, torch.arange(count, device=device)), stored)[0]
    if (output := _output(layer, call)) is None:
        return variants[0]

    def misfit(read_expert: Reader) -> float:
        expected, squares = Oracle.of(replace(stored, read_expert=read_expert), count)(call)
        metric = Metric(squares)
        errors = metric.errors(output / gain - expected, metric.norm(expected)).view(-1, count)
        # In logarithms, so that a faulty expert's large errors do not decide.
        return float(errors.square().mean(dim=0).log().nan_to_num(0, 0, 0).sum())

    return min(variants, key=misfit)


def _output(layer: EngineLayer, call: Call) -> Tensor | None:
    """None: the kernel raises, which the audit will meet too."""
    size = min(MAX_CALL, layer.spec.max_tokens or MAX_CALL)
    try:
        outputs = [layer.run_experts(call[start : start + size]) for start in range(0, len(call), size)]
    except DeviceCrashed:
        raise
    except KernelError:
        return None
    return torch.cat([by_rank(output)[0].float() for output in outputs])


def _with_logits_as_run(router: Router, routed: Call) -> Router:
    """If a known mistake explains the routing, the logits are not to blame, and must not excuse it."""
    mistaken = [other for _, other in (*rounded_biases(router), *mistaken_routers(router))]
    is_exact = any(not is_misrouted(other, routed).any() for other in (router, *mistaken))
    return router if is_exact else replace(router, coarser_logits=routed.hidden_states.dtype)


def is_nearer(gain: float, scale: float) -> bool:
    """To the routed scale than to 1."""
    with suppress(ValueError):  # a gain of zero or less
        return abs(math.log(gain / scale)) < abs(math.log(gain))
    return False
