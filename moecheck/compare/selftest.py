"""Judging the gate itself: did it catch each fault, and stay quiet on each harmless change?"""

from collections.abc import Sequence
from dataclasses import dataclass

from moecheck.compare.verdict import Verdict
from moecheck.engines.auditing import Change


@dataclass(frozen=True)
class Outcome:
    change: Change
    verdict: Verdict | None  # None: the change cannot apply

    @property
    def result(self) -> str:
        if self.verdict is None:
            return "not applicable"
        if self.verdict.outcome == "error":
            return "no verdict"
        if self.change.harmless:
            return "quiet" if self.verdict.outcome == "pass" else "FALSE ALARM"
        return "caught" if self.verdict.outcome == "fail" else "MISSED"


def judge_outcomes(outcomes: Sequence[Outcome]) -> str:
    results = {outcome.result for outcome in outcomes} - {"not applicable"}
    if results & {"MISSED", "FALSE ALARM"}:
        return "fail"
    return "error" if "no verdict" in results or not results else "pass"
