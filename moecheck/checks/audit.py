"""audit: is every expert of every layer computed correctly? If not: where, when and how?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from moecheck.auditor.report import AuditOptions, AuditReport, Deviation
from moecheck.causes import Cause
from moecheck.checks.deviations import DeviationRecord, findings_of
from moecheck.checks.probes import TOP_K, probe_batches, requests
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.verdict import CheckResult, Finding, named, percent
from moecheck.config.recipe import Recipe
from moecheck.engines.auditing import Auditable, AuditRequest, HasAgent
from moecheck.engines.protocol import Engine
from moecheck.errors import Unsupported
from moecheck.progress import Advance, progress, say
from moecheck.store.ran import Ran
from moecheck.store.snapshot import CheckHeader, Measurement
from moecheck.store.validation import Stored


class StoredCoverage(Stored):
    layers: int
    experts: int
    calls: int
    worst_error: float
    limit: float


class AuditAbout(Stored):
    coverage: StoredCoverage
    notes: list[str]
    reproduction: list[str] = []  # the files of the smallest failing call


class AuditPlan:
    def __init__(self, recipe: Recipe, engine: Engine, layers: Sequence[int] | None = None) -> None:
        if not isinstance(engine, Auditable):
            raise Unsupported("this engine cannot reach inside the model")
        if isinstance(engine, HasAgent):
            if layers:
                engine.keep_only(layers)
            engine.prepare_audit()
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
            _store(audit(layers, self._options, partial(_after_layer, advance, set())), into)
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
    findings = findings_of(measured.records)
    noun = "layer" if coverage["layers"] == 1 else "layers"
    scope = f"{coverage['experts']} experts in {coverage['layers']} {noun}"
    if findings:
        wrong = {layer for finding in findings for layer in finding.layers or []}
        summary = f"{named('layer', sorted(wrong))} wrong; {scope} checked"
    else:
        summary = (
            f"{scope} match the oracle and the checkpoint in {coverage['calls']} calls; "
            f"worst row off by {percent(coverage['worst_error'])} "
            f"(a typical row's limit: {percent(coverage.get('row_limit') or coverage['limit'])})"
        )
    notes = [*([] if findings else _claims(coverage)), *measured.header.about["notes"]]
    metrics = coverage | {"max_error": _max_error(coverage["worst_error"], findings)}
    if files := measured.header.about.get("reproduction"):
        metrics["reproduction"] = files
    return CheckResult(name, summary, metrics, findings, notes)


def with_tf32_as_found(ran: Ran, audit: Measurement | None) -> Ran:
    """No engine says whether its fp32 is TF32, and the other checks' limits depend on it."""
    if ran.dtype != "float32" or audit is None or "coverage" not in audit.header.about:
        return ran
    is_tf32 = any("TF32" in rounding for rounding in audit.header.about["coverage"]["rounding"])
    if audit.records and not is_tf32:  # a fault can hide the rounding
        return ran
    return ran.model_copy(update={"tf32": is_tf32})


def _max_error(of_passing_rows: float, findings: list[Finding]) -> float:
    """Infinite, and so null in JSON, if an output was not a number."""
    if any(finding.cause == Cause.NON_FINITE for finding in findings):
        return math.inf
    return max([of_passing_rows, *(finding.error or 0.0 for finding in findings)])


def _after_layer(advance: Advance, told: set[str], deviations: list[Deviation]) -> None:
    """Tells of each cause at once, since an author need not wait for the other layers."""
    for finding in findings_of(asdict(deviation) for deviation in deviations if deviation.cause not in told):
        experts = f", {named('expert', finding.experts)}" if finding.experts else ""
        say(f"audit: FAIL, {finding.cause} in {named('layer', finding.layers or [])}{experts}")
    told.update(deviation.cause for deviation in deviations)
    advance(1)


def _store(report: AuditReport, into: Measurement) -> None:
    into.records = [asdict(deviation) for deviation in report.deviations]
    into.attachments = report.reproduction
    files = list(report.reproduction)
    into.header.about = {"coverage": asdict(report.coverage), "notes": report.notes, "reproduction": files}


def _claims(coverage: dict[str, Any]) -> list[str]:
    """What a pass covered. Older snapshots do not say."""
    if "largest_call" not in coverage:
        return []
    return [
        f"Covered: {', '.join(coverage['parts'])}; calls of 1 to {coverage['largest_call']:,} tokens.",
        f"Rounding that fitted: {'; '.join(coverage['rounding'])}.",
        f"One expert off by {percent(coverage['smallest_gain'])} would have shown, "
        f"and so would one typical row off by {percent(coverage['row_limit'])}.",
    ]
