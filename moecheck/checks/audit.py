"""audit: is every expert of every layer computed correctly? If not: where, when and how?"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from moecheck.auditor.coverage import Claim, Gap, Part, joined
from moecheck.auditor.report import AuditOptions, AuditReport, Deviation, describe_gap
from moecheck.checks import audit_after_load
from moecheck.checks.audit_after_load import AFTER_LOAD
from moecheck.checks.comparability import how_to_leave_out
from moecheck.checks.deviations import DeviationRecord, findings_of, max_error
from moecheck.checks.probes import TOP_K, probe_batches, requests, short_window
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.verdict import CheckResult, named, percent
from moecheck.config.recipe import Recipe
from moecheck.engines.auditing import Auditable, AuditRequest, Balancing, HasAgent
from moecheck.engines.protocol import Engine
from moecheck.errors import Unsupported
from moecheck.progress import progress, say
from moecheck.store.ran import Ran
from moecheck.store.snapshot import CheckHeader, Measurement
from moecheck.store.validation import Stored

if TYPE_CHECKING:  # it imports torch
    from moecheck.auditor.protocol import EngineLayer

AFTER_REBALANCING = "after a rebalancing"


class StoredClaim(Stored):
    token_counts: list[int]
    largest_call: int
    row_limit: float
    smallest_gain: float


class StoredGap(Stored):
    part: Part
    reason: str
    is_known: bool
    is_whole: bool
    layers: list[int]
    token_counts: list[int]


class StoredCoverage(Stored):
    layers: int
    experts: int
    calls: int
    worst_error: float
    limit: float
    claims: dict[str, StoredClaim] = {}


class AuditAbout(Stored):
    coverage: StoredCoverage
    notes: list[str]
    gaps: list[StoredGap] = []
    reproduction: list[str] = []  # the files of the smallest failing call


class AuditPlan:
    """After load, a few of its calls are made again: a server may move or rescale its experts while it runs."""

    def __init__(
        self, recipe: Recipe, engine: Engine, layers: Sequence[int] | None = None, after_load: bool = False
    ) -> None:
        if not isinstance(engine, Auditable):
            raise Unsupported("this engine cannot reach inside the model")
        if isinstance(engine, HasAgent):
            if layers:
                engine.keep_only(layers)
            engine.prepare_audit()
        self._engine, settings = engine, recipe.audit
        probes = [] if layers or after_load else probe_batches(recipe, engine, short_window(engine))
        batches = [requests(batch) for batch in probes]
        if "replay" not in recipe.checks:  # which would take its logits from the same forward pass
            batches = [[replace(r, first=len(r.tokens) - 1) for r in batch] for batch in batches]
        self._request = AuditRequest(batches, TOP_K, layers or (), settings.expert_tp)
        self._options = AuditOptions(settings.seed, settings.tolerance, tuple(settings.tokens), settings.max_tokens)
        self.header = CheckHeader(kind="audit", repeats="audit" if after_load else None)

    def measure(self, into: Measurement) -> Iterator[None]:
        from moecheck.auditor.audit import Auditor  # it imports torch, which judging does not need
        from moecheck.auditor.brief import BriefAuditor

        name, kind = (AFTER_LOAD, BriefAuditor) if self.header.repeats else ("audit", Auditor)
        with self._engine.audited_layers(self._request) as layers, progress(name, len(layers)) as advance:
            auditor = kind(layers, self._options)
            told: set[str] = set()
            for deviations in auditor.run():
                _tell(name, deviations, told)
                advance(1)
                _store(auditor.report, into)
                if deviations:  # so that they outlive whatever ends the audit
                    yield
            if not (self.header.repeats or auditor.report.deviations):
                self._audit_after_rebalancing(layers, auditor.report)
            _store(auditor.report, into)
        into.header.complete = True
        yield

    def _audit_after_rebalancing(self, layers: Sequence["EngineLayer"], report: AuditReport) -> None:
        from moecheck.auditor.brief import RebalancedAuditor

        if not (isinstance(self._engine, Balancing) and self._engine.balances_load()):
            return
        if reason := self._engine.rebalance():
            report.gaps.append(Gap("experts", f"none was called after a rebalancing: {reason}", is_known=True))
            return
        again = RebalancedAuditor(layers, self._options)
        for deviations in again.run():
            report.deviations += [replace(each, conditions=[AFTER_REBALANCING]) for each in deviations]
        report.gaps += again.report.gaps
        report.coverage.calls += again.report.coverage.calls
        report.notes.append("Every replica of each expert was called, before and after a rebalancing.")

    def measure_noise(self, measured: Measurement) -> None:
        """The audit needs no baseline."""


def plan(name: str, recipe: Recipe, engine: Engine) -> AuditPlan:
    return AuditPlan(recipe, engine)


def validate(measurement: Measurement) -> None:
    AuditAbout.model_validate(measurement.header.about)
    for record in measurement.records:
        DeviationRecord.model_validate(record)


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    if measured.header.repeats:
        return audit_after_load.judge(name, measured, context.baseline)
    coverage = measured.header.about["coverage"]
    findings = findings_of(measured.records)
    noun = "layer" if coverage["layers"] == 1 else "layers"
    scope = f"{coverage['experts']} experts in {coverage['layers']} {noun}"
    gaps = [Gap(**gap) for gap in measured.header.about.get("gaps", [])]
    unexpected = [gap for gap in gaps if not gap.is_known]
    if findings:
        wrong = {layer for finding in findings for layer in finding.layers or []}
        summary = f"{named('layer', sorted(wrong))} wrong; {scope} checked"
    elif unexpected:
        summary = f"{describe_gap(unexpected[0], coverage['layers'])} {how_to_leave_out(name)}"
    else:
        summary = (
            f"{scope} match the oracle and the checkpoint in {coverage['calls']} calls; "
            f"worst row off by {percent(coverage['worst_error'])} "
            f"(a typical row's limit: {percent(coverage.get('row_limit') or coverage['limit'])})"
        )
    notes = [] if findings or unexpected else _claims(coverage)
    notes += [describe_gap(gap, coverage["layers"]) for gap in gaps] + measured.header.about["notes"]
    metrics = coverage | {"max_error": max_error(coverage["worst_error"], findings)}
    if files := measured.header.about.get("reproduction"):
        metrics["reproduction"] = files
    return CheckResult(name, summary, metrics, findings, notes, gaps=gaps)


def with_tf32_as_found(ran: Ran, audit: Measurement | None) -> Ran:
    """No engine says whether its fp32 is TF32, and the other checks' limits depend on it."""
    if ran.dtype != "float32" or audit is None or "coverage" not in audit.header.about:
        return ran
    is_tf32 = any("TF32" in rounding for rounding in audit.header.about["coverage"]["rounding"])
    if audit.records and not is_tf32:  # a fault can hide the rounding
        return ran
    return ran.model_copy(update={"tf32": is_tf32})


def _tell(name: str, deviations: list[Deviation], told: set[str]) -> None:
    """Tells of each cause at once, since an author need not wait for the other layers."""
    for finding in findings_of(asdict(deviation) for deviation in deviations if deviation.cause not in told):
        experts = f", {named('expert', finding.experts)}" if finding.experts else ""
        say(f"{name}: FAIL, {finding.cause} in {named('layer', finding.layers or [])}{experts}")
    told.update(deviation.cause for deviation in deviations)


def _store(report: AuditReport, into: Measurement) -> None:
    into.records = [asdict(deviation) for deviation in report.deviations]
    # After load, the call would not fail on a fresh server, and its file would replace the first audit's.
    into.attachments = {} if into.header.repeats else report.reproduction
    into.header.about = {
        "coverage": asdict(report.coverage),
        "gaps": [asdict(gap) for gap in joined(report.gaps)],
        "notes": list(report.notes),
        "reproduction": list(into.attachments),
    }


def _claims(coverage: dict[str, Any]) -> list[str]:
    """What a pass covered. Older snapshots say less, or nothing."""
    if "largest_call" not in coverage:
        return []
    notes = [f"Covered: {', '.join(coverage['parts'])}.", f"Rounding that fitted: {'; '.join(coverage['rounding'])}."]
    of_experts = {name: coverage[name] for name in ("largest_call", "row_limit", "smallest_gain")}
    claims = coverage.get("claims") or {"experts": {"token_counts": [], **of_experts}}
    return notes + [_claim(part, Claim(**claim)) for part, claim in claims.items()]


def _claim(part: str, claim: Claim) -> str:
    calls = f"calls of 1 to {claim.largest_call:,} tokens"
    if claim.token_counts:
        calls += f", {len(claim.token_counts)} sizes of them in every layer"
    if part == "router":
        return f"The router: {calls}. Any other expert than a near-tie explains would have shown."
    scaled = "One expert" if part == "experts" else "The routed scale"
    return (
        f"The {part}: {calls}. {scaled} off by {percent(claim.smallest_gain)} would have shown, "
        f"and so would one typical row off by {percent(claim.row_limit)}."
    )
