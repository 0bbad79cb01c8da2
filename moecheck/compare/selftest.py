"""Judging the gate itself: did it catch each fault, and stay quiet on each harmless change?"""

from collections.abc import Sequence
from dataclasses import dataclass

from moecheck.auditor.report import Change
from moecheck.compare.verdict import Verdict


@dataclass(frozen=True)
class Outcome:
    change: Change
    verdict: Verdict | None  # None: the change cannot apply
    is_dormant: bool = False  # a fault that never triggered, and so is neither caught nor missed
    was_named: bool = False  # in --faults

    @property
    def result(self) -> str:
        if self.verdict is None:
            return "not applicable"
        if self.verdict.outcome == "error":
            return "no verdict"
        if self.is_dormant:
            return "never triggered" if self.verdict.outcome == "pass" else "FALSE ALARM"
        if self.change.harmless:
            return "quiet" if self.verdict.outcome == "pass" else "FALSE ALARM"
        if self.verdict.outcome != "fail":
            return "MISSED"
        return "caught" if _is_rightly_placed(self.change, self.verdict) else "MISPLACED"


def judge_outcomes(outcomes: Sequence[Outcome]) -> str:
    results = {outcome.result for outcome in outcomes} - {"not applicable", "never triggered"}
    if results & {"MISSED", "MISPLACED", "FALSE ALARM"}:
        return "fail"
    if any(outcome.is_dormant and outcome.was_named for outcome in outcomes):
        return "error"
    return "error" if "no verdict" in results or not results else "pass"


def _is_rightly_placed(change: Change, verdict: Verdict) -> bool:
    """The audit and the trace must name the fault's place alone. If they name none, `replay` must name no wrong one."""
    findings = {check.name: check.findings for check in verdict.checks}
    located = [*findings.get("audit", []), *findings.get("trace", []), *findings.get("ran", [])]
    layers = {layer for finding in located or findings.get("replay", []) for layer in finding.layers or []}
    if change.layer is not None and layers != {change.layer} and (located or layers):
        return False
    if not (inside := findings.get("audit") or findings.get("trace")):
        return True
    experts = {expert for finding in inside for expert in finding.experts or []}
    counts = {count for finding in inside for count in finding.token_counts or []}
    experts_fit = not change.experts or experts == set(change.experts)
    return experts_fit and (not change.token_counts or counts == set(change.token_counts))
