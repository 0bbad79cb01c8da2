"""Judging the gate itself: did it catch each fault, and stay quiet on each harmless change?"""

from collections.abc import Sequence
from dataclasses import dataclass

from moecheck.compare.verdict import Verdict
from moecheck.engines.auditing import Change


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
        return "caught" if self.verdict.outcome == "fail" else "MISSED"


def judge_outcomes(outcomes: Sequence[Outcome]) -> str:
    results = {outcome.result for outcome in outcomes} - {"not applicable", "never triggered"}
    if results & {"MISSED", "FALSE ALARM"}:
        return "fail"
    if any(outcome.is_dormant and outcome.was_named for outcome in outcomes):
        return "error"
    return "error" if "no verdict" in results or not results else "pass"
