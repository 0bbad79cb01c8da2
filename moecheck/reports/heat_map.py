"""Where in the model a run is off: a square for each layer and expert, and from a trace for each layer and position."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from moecheck.auditor.report import short_ranges
from moecheck.causes import Cause
from moecheck.checks.replay import layer_trace, probe_ids
from moecheck.checks.trace import error_map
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
    wrong: list[list[int]]  # for each layer, the experts that the audit, the trace or the scan blames
    is_traced: bool = False  # the levels are errors against the oracle, and not changes from a baseline
    crashed: list[int] = field(default_factory=list)  # the layers that a crash names

    def blamed(self) -> list[str]:
        """`wrong` in words, since a square can be too small to count off."""
        layers_of = defaultdict(list)
        for layer, levels, wrong in zip(self.layers, self.levels, self.wrong, strict=False):
            if wrong:
                layers_of["every expert" if len(wrong) == len(levels) else _named("expert", wrong)].append(layer)
        return [f"{_named('layer', layers)}, {experts}" for experts, layers in layers_of.items()]


@dataclass
class PositionMap:
    first_positions: list[int]  # of each column
    sites: dict[str, list[float | None]]  # the largest error, as a share of its limit. None: no row was judged


def heat_map(verdict: Verdict, run: Snapshot, baseline: Snapshot | None) -> HeatMap | None:
    layers, experts = verdict.ran.moe_layers, verdict.ran.experts
    if not (layers and experts):
        return None
    of_experts = [check for check in verdict.checks if check.name in ("audit", "audit-after-load", "scan")]
    findings = [finding for check in of_experts for finding in check.findings]
    traced = (finding for check in verdict.checks if check.name == "trace" for finding in check.findings)
    findings += [finding for finding in traced if finding.source == "kernel"]
    # A crash names a layer, and says nothing of its experts.
    findings = [finding for finding in findings if finding.cause != Cause.CRASH]
    crashes = [finding for check in verdict.checks for finding in check.findings if finding.cause == Cause.CRASH]
    crashed = [layer for layer in layers if any(layer in (crash.layers or []) for crash in crashes)]
    wrong = [
        sorted(
            {e for finding in findings if layer in (finding.layers or []) for e in finding.experts or range(experts)}
        )
        for layer in layers
    ]
    if traces := _traces(run, baseline):
        return HeatMap(layers, _levels(*traces, experts), wrong, crashed=crashed)
    if (errors := error_map(run.measurements.get("trace"))) and errors.by_expert:
        by_layer = (errors.by_expert.get(str(layer), [None] * experts) for layer in layers)
        levels = ["".join(map(_level, of_experts)) for of_experts in by_layer]
        return HeatMap(layers, levels, wrong, is_traced=True, crashed=crashed)
    if any(wrong) or crashed:
        return HeatMap(layers, [UNKNOWN * experts] * len(layers), wrong, crashed=crashed)
    return None


def position_map(run: Snapshot) -> PositionMap | None:
    errors = error_map(run.measurements.get("trace"))
    return PositionMap(errors.first_positions, errors.by_position) if errors and errors.by_position else None


def _level(error: float | None) -> str:
    return UNKNOWN if error is None else str(np.digitize(error, EDGES))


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
        return _level(float(np.quantile(changes, QUANTILE)) if len(changes) else None)

    return ["".join(level(layer, expert) for expert in range(experts)) for layer in range(change.shape[1])]
