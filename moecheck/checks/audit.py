"""audit: is every expert of every layer computed correctly? If not: where, when and how?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from statistics import median

from moecheck.checks.probes import TOP_K, probe_batches, requests
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.verdict import CheckResult, Finding, named, ranges
from moecheck.config.recipe import Recipe
from moecheck.engines.auditing import Auditable, AuditReport, Deviation
from moecheck.engines.protocol import Engine
from moecheck.errors import Unsupported
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, Measurement

SAME_FACTOR = 0.02


class AuditPlan:
    def __init__(self, recipe: Recipe, engine: Engine, layers: Sequence[int] | None = None) -> None:
        if not isinstance(engine, Auditable):
            raise Unsupported("this engine cannot reach inside the model")
        self._engine, self._settings, self._layers = engine, recipe.audit, layers
        self._batches = [] if layers else [requests(batch) for batch in probe_batches(recipe, engine)]
        if "replay" not in recipe.checks:  # which would take its logits from the same forward pass
            self._batches = [[replace(r, first=len(r.tokens) - 1) for r in batch] for batch in self._batches]
        self.header = CheckHeader(kind="audit")

    def measure(self, into: Measurement) -> Iterator[None]:
        with progress("audit", len(self._batches) or None) as advance:
            if self._layers:
                reports = iter([self._engine.audit_layers(self._layers, self._settings)])
            else:
                reports = self._engine.audit(self._batches, TOP_K, self._settings)
            for done, report in enumerate(reports, start=1):
                _store(report, into)
                into.header.complete = done >= len(self._batches)
                advance(1)
                yield

    def measure_noise(self, measured: Measurement) -> None:
        """The audit needs no baseline."""


def plan(name: str, recipe: Recipe, engine: Engine) -> AuditPlan:
    return AuditPlan(recipe, engine)


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    coverage = measured.header.about["coverage"]
    findings = [_finding(group) for group in _fold(_without_echoes(measured))]
    scope = f"{coverage['experts']} experts in {coverage['layers']} layer{'s' * (coverage['layers'] > 1)}"
    if findings:
        wrong = {layer for finding in findings for layer in finding.layers or []}
        summary = f"{named('layer', sorted(wrong))} wrong; {scope} checked"
    else:
        summary = (
            f"{scope} match the oracle and the checkpoint; worst row {coverage['worst_error']:.2g} "
            f"(floor {coverage['limit']:.2g}) in {coverage['calls']} calls"
        )
    return CheckResult(name, summary, dict(coverage), findings, list(measured.header.about["notes"]))


def _store(report: AuditReport, into: Measurement) -> None:
    into.records = [asdict(deviation) for deviation in report.deviations]
    into.attachments = report.reproduction
    notes = ["The smallest failing call is in the snapshot: run its reproduce.py."] if report.reproduction else []
    into.header.about = {"coverage": report.coverage, "notes": report.notes + notes}


def _without_echoes(measured: Measurement) -> list[Deviation]:
    """Infinite weights make any kernel's output NaN, even where their router weight is zero."""
    deviations = [Deviation(**record) for record in measured.records]
    poisoned = {d.layer for d in deviations if (d.source, d.cause) == ("weights", "non-finite")}
    return [d for d in deviations if not (d.source == "kernel" and d.cause == "non-finite" and d.layer in poisoned)]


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
    where += ["in the loaded weights"] if first.source == "weights" else []
    where += [f"at {ranges(first.token_counts)} tokens"] if first.token_counts else []
    where += [first.occasion] if first.occasion else []
    cause = first.cause if factor is None else f"scaled x{factor:.3g}"
    details = "; ".join(list(dict.fromkeys(deviation.detail for deviation in group if deviation.detail))[:2])
    message = f"{', '.join(where)}: {cause}{f' ({details})' if details else ''}."
    if error is not None and error != float("inf"):
        message += f" Error {error * 100:.3g}%, limit {(first.limit or 0) * 100:.2g}%."
    return Finding(message, cause, layers, experts, first.token_counts, factor, error)
