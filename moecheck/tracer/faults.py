"""From each layer's wrong rows to deviations. Layers that are wrong alike share one search for the conditions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.auditor.report import Deviation, short_ranges
from moecheck.causes import Cause
from moecheck.tracer import conditions
from moecheck.tracer.judge import Judged
from moecheck.tracer.recording import RowFacts

SHARE_FOR_EVERY_LAYER = 0.5
RARE_SHARE = 0.05


@dataclass(frozen=True)
class Fault:
    deviation: Deviation
    wrong: Tensor  # [N]
    is_judged: Tensor  # [N]

    @staticmethod
    def of(deviation: Deviation, judged: Judged) -> "Fault":
        if deviation.source != "head":  # whose errors are in nats
            errors, limits = judged.errors[judged.wrong], judged.limits[judged.wrong]
            is_past = errors > limits
            if is_past.sum() > len(errors) / 2:  # or else it is a steady factor, which no row's limit is about
                deviation = replace(deviation, error=float(errors.median()), limit=float(limits.median()))
        return Fault(deviation, judged.wrong, judged.is_judged)


def deviations_of(faults: Sequence[Fault], facts: RowFacts, layer_count: int) -> list[Deviation]:
    alike: dict[tuple, list[Fault]] = defaultdict(list)
    for fault in _with_dense_layers_joined(faults, layer_count):
        found = fault.deviation
        alike[found.source, found.cause, tuple(found.experts), tuple(found.ranks)].append(fault)
    deviations = []
    for group in alike.values():
        wrong = torch.stack([fault.wrong for fault in group]).sum(dim=0)
        judged = torch.stack([fault.is_judged for fault in group]).sum(dim=0)
        separating = conditions.separating(facts, wrong, judged)
        descriptions = [condition.description for condition in separating]
        counts = [count for condition in separating for count in condition.token_counts]
        for fault in group:
            deviation = replace(fault.deviation, conditions=descriptions, token_counts=counts)
            deviations.append(deviation if separating else _with_rare_rows(deviation, fault, facts))
    return deviations


def _with_rare_rows(deviation: Deviation, fault: Fault, facts: RowFacts) -> Deviation:
    """A few rows prove no condition, and are then told of themselves."""
    count, judged = int(fault.wrong.sum()), int(fault.is_judged.sum())
    if count > RARE_SHARE * judged:
        return deviation
    rows = f"in {count:,} of {judged:,} rows"
    if not deviation.is_drafter:
        rows += f", at positions {short_ranges(facts.position[fault.wrong].unique().tolist())}"
    return replace(deviation, detail=", ".join(filter(None, [deviation.detail, rows])))


def _with_dense_layers_joined(faults: Sequence[Fault], layer_count: int) -> list[Fault]:
    """Attention and a shared expert have nothing in common but the kernel of their matrices."""
    of_attention = [fault for fault in faults if fault.deviation.source in ("attention", "dense")]
    of_shared = [fault for fault in faults if fault.deviation.cause == Cause.SHARED_EXPERT]
    # The first wrong link widens the limits of those after it, so they may not all show.
    if not of_attention or len(of_shared) <= max(1, SHARE_FOR_EVERY_LAYER * layer_count):
        return list(faults)
    detail = "attention and the shared experts alike, as when the kernel of every dense matrix is wrong"

    def joined(fault: Fault) -> Fault:
        if not any(fault is other for other in (*of_attention, *of_shared)):
            return fault
        deviation = replace(fault.deviation, source="dense", cause=Cause.UNEXPLAINED, detail=detail, factor=None)
        return replace(fault, deviation=deviation)

    return list(map(joined, faults))
