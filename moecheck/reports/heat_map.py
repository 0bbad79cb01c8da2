"""Where in the model a run differs from its baseline: a square for each layer and expert."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from moecheck.auditor.report import short_ranges
from moecheck.checks.replay import layer_trace, probe_ids
from moecheck.compare.departure import relative_change
from moecheck.compare.verdict import Verdict
from moecheck.engines.protocol import LayerTrace
from moecheck.store.snapshot import Snapshot

# Level n is from EDGES[n - 1] up to EDGES[n].
EDGES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)
QUANTILE = 0.1
UNKNOWN = "."


@dataclass
class HeatMap:
    layers: list[int]
    levels: list[str]  # for each layer, one digit for each expert
    wrong: list[list[int]]  # for each layer, the experts that the audit or the scan blames

    def blamed(self) -> list[str]:
        """`wrong` in words, since a square can be too small to count off."""
        layers_of = defaultdict(list)
        for layer, levels, wrong in zip(self.layers, self.levels, self.wrong, strict=False):
            if wrong:
                layers_of["every expert" if len(wrong) == len(levels) else _named("expert", wrong)].append(layer)
        return [f"{_named('layer', layers)}, {experts}" for experts, layers in layers_of.items()]


def heat_map(verdict: Verdict, run: Snapshot, baseline: Snapshot | None) -> HeatMap | None:
    layers, experts = verdict.ran.moe_layers, verdict.ran.experts
    if not (layers and experts):
        return None
    findings = [finding for check in verdict.checks if check.name in ("audit", "scan") for finding in check.findings]
    wrong = [
        sorted(
            {e for finding in findings if layer in (finding.layers or []) for e in finding.experts or range(experts)}
        )
        for layer in layers
    ]
    if traces := _traces(run, baseline):
        return HeatMap(layers, _levels(*traces, experts), wrong)
    return HeatMap(layers, [UNKNOWN * experts] * len(layers), wrong) if any(wrong) else None


def _named(noun: str, numbers: list[int]) -> str:
    return f"{noun}{'s' if len(numbers) > 1 else ''} {short_ranges(numbers)}"


def _traces(run: Snapshot, baseline: Snapshot | None) -> tuple[LayerTrace, LayerTrace] | None:
    candidate, stored = (side.measurements.get("replay") if side else None for side in (run, baseline))
    if not (candidate and stored and candidate.records):
        return None
    before, after = (layer_trace(side, probe_ids(candidate)) for side in (stored, candidate))
    return (before, after) if before and after else None


def _levels(before: LayerTrace, after: LayerTrace, experts: int) -> list[str]:
    """A broken expert changes all its tokens. Its neighbours in the top k have others too, and so get a low level."""
    change = relative_change(before.sketch, after.sketch)  # [T, L]

    def level(layer: int, expert: int) -> str:
        changes = change[(after.routing[:, layer] == expert).any(axis=1), layer]
        return str(np.digitize(np.quantile(changes, QUANTILE), EDGES)) if len(changes) else UNKNOWN

    return ["".join(level(layer, expert) for expert in range(experts)) for layer in range(change.shape[1])]
