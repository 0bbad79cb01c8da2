"""What history keeps of a verdict in one line: what was judged, what was wrong, and the figures to follow."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from moecheck.auditor.report import ranges
from moecheck.causes import Cause
from moecheck.checks.tasks.conclusion import HIGHEST_PASSING, LOWEST_PASSING
from moecheck.compare.limits import label
from moecheck.compare.verdict import INCONCLUSIVE, CheckResult, Finding, Verdict
from moecheck.pipeline.trail import STOPPED
from moecheck.reports.history.kinds import (
    CANNOT_RUN,
    CRASHED,
    KERNEL_RAISED,
    LOCATING_CHECKS,
    MAX_PROBLEMS,
    NUMERICS,
    OTHER_RAN,
    QUALITY,
    TIMED_OUT,
    gravity,
)
from moecheck.reports.text import inert
from moecheck.store.history import Figure, Problem
from moecheck.store.snapshot import Snapshot
from moecheck.store.versions import for_history

MAX_REASON_LENGTH = 600
WORST_STATISTIC = "worst statistic / its limit"
SCORE_DIGITS = 10  # so that a score at its limit is not a last bit past it
# Causes that a user of the model would notice. Any other is a change in numbers, which may or may not matter.
QUALITY_CAUSES = {
    Cause.SCORE_FELL,
    Cause.BELOW_EXPECTED_SCORE,
    Cause.GARBLED,
    Cause.EXPECTATION_NOT_MET,
    Cause.NON_FINITE,
    Cause.REPLIES_EMPTY,
    Cause.REPLIES_CUT_OFF,
    Cause.REPLIES_GARBLED,
    Cause.REPLY_LENGTH_CHANGED,
    Cause.ACCEPTANCE_LENGTH_FELL,
}


def summarize(verdict: Verdict) -> dict[str, Any]:
    ran = verdict.ran
    versions = {"engine": ran.engine_version, "model revision": ran.revision, "device": ran.device}
    if ran.server:
        versions |= for_history(ran.server)
    fields: dict[str, Any] = {
        "status": verdict.outcome,
        "exit_code": verdict.exit_code,
        "skipped": [check.name for check in verdict.checks if check.status == "skipped"],
        "unverified": ran.unverified,
        "versions": {name: version for name, version in versions.items() if version},
        "figures": figures_of(verdict.checks),
    }
    problems = [problem for check in verdict.checks for problem in _problems(check)]
    if verdict.outcome == "error" and not verdict.is_inconclusive:
        problems.append(_lack_of_verdict([check for check in verdict.checks if not check.is_inconclusive]))
    return fields | _described(sorted(problems, key=lambda problem: gravity(problem.kind)))


def judged_checks(verdict: Verdict, run: Snapshot) -> dict[str, int]:
    """Those that finished and could have failed, each with its items if it is a task."""
    judged = {}
    for check in verdict.checks:
        measured = run.measurements.get(check.name)
        if not measured or not measured.header.complete or measured.header.interruption:
            continue
        # The scan is no evidence for a kernel, but it is for the checkpoint.
        is_sound_scan = (check.name, check.status) == ("scan", "pass")
        if check.status == "fail" or check.is_evidence or check.is_inconclusive or is_sound_scan:
            judged[check.name] = len(measured.records) if measured.header.kind == "task" else 0
    return judged


def without_verdict(exit_code: int, kind: str, reason: str) -> dict[str, Any]:
    status = "fail" if exit_code == 1 else "error"
    return {"status": status, "exit_code": exit_code} | _described([Problem(kind=kind, reason=_shortened(reason))])


def figures_of(checks: Sequence[CheckResult]) -> dict[str, Figure]:
    return {
        f"{check.name}: {name}": Figure(**fields)
        for check in checks
        for name, fields in _figures(check)
        if all(math.isfinite(number) for number in fields.values() if isinstance(number, float))
    }


def _figures(check: CheckResult) -> Iterator[tuple[str, dict[str, Any]]]:
    metrics = check.metrics
    limit = metrics.get("limits", {}).get("trimmed_kl", {}).get("value")
    if "worst_error" in metrics:
        yield from _worst_error(check)
    yield from _worst_statistic(check)
    if limit and "trimmed_kl" in (distance := metrics.get("against_baseline", metrics)):
        yield "trimmed mean KL", {"value": distance["trimmed_kl"], "high": limit}
    if rate := metrics.get("divergence_rate"):
        yield "divergence rate", {"value": rate["value"], "high": rate["limit"]["value"]}
    for key, figures in metrics.get("gated", {}).items():
        if "baseline_score" in figures:
            yield key.removesuffix(",none"), _score(figures)
    if metrics.get("acceptance_length") is not None:
        yield "acceptance length", {"value": metrics["acceptance_length"]}


def _score(figures: dict[str, Any]) -> dict[str, Any]:
    baseline, (low, high) = figures["baseline_score"], figures["interval"]
    return {
        "value": round(baseline + figures["difference"], SCORE_DIGITS),
        "low": baseline - (high - low) / 2,
        "high": baseline + (high - low) / 2,
        "lowest_passing": _rounded(figures.get(LOWEST_PASSING)),
        "highest_passing": _rounded(figures.get(HIGHEST_PASSING)),
    }


def _rounded(score: float | None) -> float | None:
    return None if score is None else round(score, SCORE_DIGITS)


def _worst_statistic(check: CheckResult) -> Iterator[tuple[str, dict[str, Any]]]:
    """Nothing for a failure that none of these statistics shows, such as one layer's: it would look healthy."""
    distance, limits = check.metrics.get("against_baseline", check.metrics), check.metrics.get("limits", {})
    shares = {name: distance[name] / limit["value"] for name, limit in limits.items() if name in distance}
    if not shares:
        return
    worst = max(shares, key=lambda name: shares[name])
    if shares[worst] > 1 or not check.findings:
        yield WORST_STATISTIC, {"value": shares[worst], "high": 1.0, "statistic": label(worst)}


def _worst_error(audit: CheckResult) -> Iterator[tuple[str, dict[str, Any]]]:
    """Nothing for a failure that no error describes: `worst_error` is of the rows that passed, and looks healthy."""
    metrics, findings = audit.metrics, audit.findings
    if metrics.get("max_error", 0) is None or any(finding.cause == Cause.NON_FINITE for finding in findings):
        return
    errors = [finding.error for finding in findings if finding.error is not None]
    if errors or not findings:
        limit = metrics.get("row_limit") or metrics["limit"]
        worst = max([metrics.get("max_error", metrics["worst_error"]), *errors])
        yield "worst error", {"value": worst, "high": limit}


def _described(problems: list[Problem]) -> dict[str, Any]:
    return {"kind": problems[0].kind, "reason": problems[0].reason, "problems": problems} if problems else {}


def _lack_of_verdict(checks: Sequence[CheckResult]) -> Problem:
    """A cell that was cut short has a kind of its own, which `expect_unavailable` does not excuse."""
    if stopped := next((check for check in checks if STOPPED in check.metrics), None):
        kind = TIMED_OUT if stopped.metrics[STOPPED] == TIMED_OUT else CRASHED
        return Problem(check=_name(stopped), kind=kind, reason=_shortened(stopped.summary))
    check = next((check for check in checks if check.status == "error"), checks[0])
    return Problem(check=_name(check), kind=CANNOT_RUN, reason=_shortened(f"{check.name}: {check.summary}"))


def _problems(check: CheckResult) -> list[Problem]:
    if check.is_inconclusive:
        reason = _shortened(f"{check.name}: {check.summary}")
        return [Problem(check=check.name, kind=INCONCLUSIVE, signature=check.name, reason=reason)]
    problems: dict[tuple[str, str], Problem] = {}
    for finding in check.findings:
        kind = _kind(check, finding)
        signature = _signature(check, finding, kind)
        problem = Problem(check=_name(check), kind=kind, signature=signature, reason=_shortened(finding.message))
        problems.setdefault((kind, signature), problem)
    return sorted(problems.values(), key=lambda problem: gravity(problem.kind))[:MAX_PROBLEMS]


def _signature(check: CheckResult, finding: Finding, kind: str) -> str:
    """It leaves out what differs between two nights of one fault: sizes, and the check that met a crash first."""
    if kind in (CRASHED, KERNEL_RAISED):
        return ""
    if check.name in LOCATING_CHECKS:
        cause = finding.cause if finding.factor is None else Cause.SCALED
        return f"{check.name}: {cause}; layers {ranges(finding.layers or [])}; experts {ranges(finding.experts or [])}"
    if kind == OTHER_RAN or finding.cause == Cause.GARBLED:
        return f"{check.name}: {finding.cause}"
    return check.name


def _name(check: CheckResult) -> str:
    return "" if check.name == "process" else check.name


def _kind(check: CheckResult, finding: Finding) -> str:
    if finding.cause == Cause.CRASH:
        return CRASHED
    if check.name == "ran":
        return OTHER_RAN
    if finding.cause == Cause.KERNEL_RAISES:
        return KERNEL_RAISED
    # The audit and the scan look at every expert, so what they find may never reach a reply.
    return QUALITY if finding.cause in QUALITY_CAUSES and check.name not in LOCATING_CHECKS else NUMERICS


def _shortened(reason: str) -> str:
    line = inert(reason[:MAX_REASON_LENGTH].replace("\n", " "))
    return f"{line}..." if len(reason) > MAX_REASON_LENGTH else line
