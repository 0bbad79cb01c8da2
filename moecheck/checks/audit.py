"""audit: is every expert of every layer computed correctly? If not: where, when and how?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from statistics import median
from typing import Any

from moecheck.auditor.report import AuditOptions, AuditReport, Deviation, short_ranges
from moecheck.checks.probes import TOP_K, probe_batches, requests
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.verdict import CheckResult, Finding, named
from moecheck.config.recipe import Recipe
from moecheck.engines.auditing import Auditable, AuditRequest
from moecheck.engines.protocol import Engine
from moecheck.errors import Unsupported
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, Measurement
from moecheck.store.validation import Stored

SAME_FACTOR = 0.02
SOURCES = {
    "weights": "in the loaded weights",
    "checkpoint": "in the checkpoint",
    "router": "in the router",
    "block": "in the block around the experts",
}


class DeviationRecord(Stored):
    layer: int
    source: str
    cause: str


class StoredCoverage(Stored):
    layers: int
    experts: int
    calls: int
    worst_error: float
    limit: float


class AuditAbout(Stored):
    coverage: StoredCoverage
    notes: list[str]


class AuditPlan:
    def __init__(self, recipe: Recipe, engine: Engine, layers: Sequence[int] | None = None) -> None:
        if not isinstance(engine, Auditable):
            raise Unsupported("this engine cannot reach inside the model")
        self._engine, settings = engine, recipe.audit
        batches = [] if layers else [requests(batch) for batch in probe_batches(recipe, engine)]
        if "replay" not in recipe.checks:  # which would take its logits from the same forward pass
            batches = [[replace(r, first=len(r.tokens) - 1) for r in batch] for batch in batches]
        self._request = AuditRequest(batches, TOP_K, layers or (), settings.expert_tp)
        self._options = AuditOptions(settings.seed, settings.tolerance, tuple(settings.tokens), settings.max_tokens)
        self.header = CheckHeader(kind="audit")

    def measure(self, into: Measurement) -> Iterator[None]:
        from moecheck.auditor.audit import audit  # it imports torch, which judging does not need

        with self._engine.audited_layers(self._request) as layers, progress("audit", len(layers)) as advance:
            _store(audit(layers, self._options, advance), into)
        into.header.complete = True
        yield

    def measure_noise(self, measured: Measurement) -> None:
        """The audit needs no baseline."""


def plan(name: str, recipe: Recipe, engine: Engine) -> AuditPlan:
    return AuditPlan(recipe, engine)


def validate(measurement: Measurement) -> None:
    AuditAbout.model_validate(measurement.header.about)
    for record in measurement.records:
        DeviationRecord.model_validate(record)


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    coverage = measured.header.about["coverage"]
    findings = [_finding(group) for group in _fold([Deviation(**record) for record in measured.records])]
    noun = "layer" if coverage["layers"] == 1 else "layers"
    scope = f"{coverage['experts']} experts in {coverage['layers']} {noun}"
    if findings:
        wrong = {layer for finding in findings for layer in finding.layers or []}
        summary = f"{named('layer', sorted(wrong))} wrong; {scope} checked"
    else:
        summary = (
            f"{scope} match the oracle and the checkpoint; worst row {coverage['worst_error']:.2g} "
            f"(floor {coverage['limit']:.2g}) in {coverage['calls']} calls"
        )
    notes = [*([] if findings else _claims(coverage)), *measured.header.about["notes"]]
    return CheckResult(name, summary, dict(coverage), findings, notes)


def _store(report: AuditReport, into: Measurement) -> None:
    into.records = [asdict(deviation) for deviation in report.deviations]
    into.attachments = report.reproduction
    notes = ["The smallest failing call is in the snapshot: run its reproduce.py."] if report.reproduction else []
    into.header.about = {"coverage": asdict(report.coverage), "notes": report.notes + notes}


def _claims(coverage: dict[str, Any]) -> list[str]:
    """What a pass covered. Older snapshots do not say."""
    if "largest_call" not in coverage:
        return []
    return [
        f"Covered: {', '.join(coverage['parts'])}; calls of 1 to {coverage['largest_call']:,} tokens.",
        f"Rounding that fitted: {'; '.join(coverage['rounding'])}.",
        f"One expert off by {coverage['smallest_gain'] * 100:.2g}% would have shown, "
        f"and so would one typical row off by {coverage['row_limit'] * 100:.2g}%.",
    ]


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
    factor = deviation.factor if deviation.source == "kernel" else None
    if factor is not None:
        factor = next((known for known in factors if abs(factor - known) <= SAME_FACTOR * abs(known)), factor)
        factors.append(factor)
    return deviation.source, deviation.cause, factor, tuple(deviation.token_counts), deviation.occasion


def _finding(group: list[Deviation]) -> Finding:
    first = group[0]
    layers = sorted({deviation.layer for deviation in group})
    experts = sorted({expert for deviation in group for expert in deviation.experts})
    factor = median(d.factor or 0.0 for d in group) if first.factor is not None else None
    error = max((d.error for d in group if d.error is not None), default=None)

    where = [named("Layer", layers), *([named("expert", experts)] if experts else [])]
    if first.source in SOURCES:
        where.append(SOURCES[first.source])
    if first.token_counts:
        where.append(f"at {short_ranges(first.token_counts)} tokens")
    if first.occasion:
        where.append(first.occasion)
    cause = first.cause if factor is None else f"scaled x{factor:.3g}"
    details = "; ".join(list(dict.fromkeys(d.detail for d in group if d.detail and d.layer == first.layer))[:2])
    message = f"{', '.join(where)}: {cause}{f' ({details})' if details else ''}."
    if error is not None and error != float("inf"):
        message += f" Error {error * 100:.3g}%, limit {(first.limit or 0) * 100:.2g}%."
    return Finding(message, cause, layers, experts, first.token_counts, factor, error)
