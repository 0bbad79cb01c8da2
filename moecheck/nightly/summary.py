"""What history keeps of a verdict in one line: the kind of failure, its first reason, and the figures to follow."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from moecheck.causes import Cause
from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.reports.history.kinds import CANNOT_RUN, KERNEL_RAISED, KINDS, NUMERICS, OTHER_RAN, QUALITY
from moecheck.reports.text import inert
from moecheck.store.history import Figure

MAX_REASON_LENGTH = 600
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
    fields: dict[str, Any] = {
        "status": verdict.outcome,
        "exit_code": verdict.exit_code,
        "skipped": [check.name for check in verdict.checks if check.status == "skipped"],
        "unverified": ran.unverified,
        "versions": {name: version for name, version in versions.items() if version},
        "figures": figures_of(verdict.checks),
    }
    if verdict.outcome == "error":
        check = next((check for check in verdict.checks if check.status == "error"), verdict.checks[0])
        return fields | without_verdict(verdict.exit_code, CANNOT_RUN, f"{check.name}: {check.summary}")
    found = [(_kind(check, finding), finding) for check in verdict.checks for finding in check.findings]
    if found:
        kind, finding = min(found, key=lambda pair: list(KINDS).index(pair[0]))
        fields |= {"kind": kind, "reason": _shortened(finding.message)}
    return fields


def without_verdict(exit_code: int, kind: str, reason: str) -> dict[str, Any]:
    status = "fail" if exit_code == 1 else "error"
    return {"status": status, "exit_code": exit_code, "kind": kind, "reason": _shortened(reason)}


def figures_of(checks: Sequence[CheckResult]) -> dict[str, Figure]:
    return {
        f"{check.name}: {name}": Figure(value=value, low=low, high=high)
        for check in checks
        for name, value, low, high in _figures(check)
        if all(number is None or math.isfinite(number) for number in (value, low, high))
    }


def _figures(check: CheckResult) -> Iterator[tuple[str, float, float | None, float | None]]:
    metrics = check.metrics
    limit = metrics.get("limits", {}).get("mean_kl", {}).get("value")
    if "worst_error" in metrics:
        errors = [finding.error for finding in check.findings if finding.error is not None]
        yield "worst error", max([metrics["worst_error"], *errors]), None, metrics["limit"]
    if limit and "mean_kl" in (distance := metrics.get("against_baseline", metrics)):
        yield "mean KL", distance["mean_kl"], None, limit
    for key, figures in metrics.get("gated", {}).items():
        if "baseline_score" in figures:
            middle, half = figures["baseline_score"], (figures["interval"][1] - figures["interval"][0]) / 2
            yield key.removesuffix(",none"), middle + figures["difference"], middle - half, middle + half
    if metrics.get("acceptance_length") is not None:
        yield "acceptance length", metrics["acceptance_length"], None, None


def _kind(check: CheckResult, finding: Finding) -> str:
    if check.name == "ran":
        return OTHER_RAN
    if finding.cause == Cause.KERNEL_RAISES:
        return KERNEL_RAISED
    # The audit and the scan look at every expert, so what they find may never reach a reply.
    return QUALITY if finding.cause in QUALITY_CAUSES and check.name not in ("audit", "scan") else NUMERICS


def _shortened(reason: str) -> str:
    line = inert(reason[:MAX_REASON_LENGTH].replace("\n", " "))
    return f"{line}..." if len(reason) > MAX_REASON_LENGTH else line
