"""From the deviations that an audit, a trace or a scan has stored to findings, with those that are alike joined."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import median
from typing import Any

from moecheck.auditor.report import NO_LAYER, Deviation, short_ranges
from moecheck.causes import Cause
from moecheck.compare.verdict import Finding, named, percent
from moecheck.store.validation import Stored

SAME_FACTOR = 0.02
SOURCES = {
    "weights": "in the loaded weights",
    "checkpoint": "in the checkpoint",
    "router": "in the router",
    "block": "in the block around the experts",
    "attention": "in attention",
    "norm": "in a norm",
    "dense": "in the dense layers",
    "head": "in the head or the sampler",
}


class DeviationRecord(Stored):
    layer: int
    source: str
    cause: str


def findings_of(records: Iterable[dict[str, Any]]) -> list[Finding]:
    return [_finding(group) for group in _fold([Deviation(**record) for record in records])]


def max_error(of_passing_rows: float, findings: list[Finding]) -> float:
    """Infinite, and so null in JSON, if an output was not a number."""
    if any(finding.cause == Cause.NON_FINITE for finding in findings):
        return math.inf
    return max([of_passing_rows, *(finding.error or 0.0 for finding in findings)])


def _fold(deviations: list[Deviation]) -> list[list[Deviation]]:
    """Join a layer's experts that fail alike, and then the layers that fail alike in the same experts."""
    in_layer: dict[tuple, list[Deviation]] = defaultdict(list)
    factors: list[float] = []
    for deviation in deviations:
        in_layer[deviation.layer, _manner(deviation, factors)].append(deviation)
    folded: dict[tuple, list[Deviation]] = defaultdict(list)
    for (_, manner), group in in_layer.items():
        folded[manner, frozenset(expert for deviation in group for expert in deviation.experts)] += group
    return list(folded.values())


def _manner(deviation: Deviation, factors: list[float]) -> tuple:
    """Fitted factors differ in their last digits, so each joins the first one that was near it."""
    factor = None if deviation.source == "weights" else deviation.factor
    if factor is not None:
        factor = next((known for known in factors if abs(factor - known) <= SAME_FACTOR * abs(known)), factor)
        factors.append(factor)
    return (
        deviation.source,
        deviation.cause,
        factor,
        tuple(deviation.token_counts),
        deviation.occasion,
        deviation.is_drafter,
        *deviation.conditions,
        *deviation.ranks,
    )


def _finding(group: list[Deviation]) -> Finding:
    first = group[0]
    layers = sorted({deviation.layer for deviation in group} - {NO_LAYER})
    experts = sorted({expert for deviation in group for expert in deviation.experts})
    factor = median(d.factor or 0.0 for d in group) if first.factor is not None else None
    error = max((d.error for d in group if d.error is not None), default=None)

    where = [named("Layer", layers) if layers else "Outside the layers"]
    if first.is_drafter:
        where[0] += " (the drafter's)"
    if experts:
        where.append(named("expert", experts))
    if first.source in SOURCES:
        where.append(SOURCES[first.source])
    if first.ranks:
        where.append(f"on {named('rank', first.ranks)}")
    if first.conditions:
        where.append(f"only {', '.join(first.conditions)}")
    elif first.token_counts:
        where.append(f"at {short_ranges(first.token_counts)} tokens")
    if first.occasion:
        where.append(first.occasion)
    cause = first.cause if factor is None else f"scaled x{factor:.3g}"
    details = "; ".join(list(dict.fromkeys(d.detail for d in group if d.detail and d.layer == first.layer))[:2])
    message = f"{', '.join(where)}: {cause}{f' ({details})' if details else ''}."
    if error is not None and error != float("inf"):
        message += f" Error {percent(error, 3)} of the correct value, limit {percent(first.limit or 0)}."
    finding = Finding(message, cause, layers, experts, first.token_counts, factor, error, first.source, first.ranks)
    return replace(finding, conditions=first.conditions, model="drafter" if first.is_drafter else None)
