"""Whether a verdict rests on its tasks alone."""

from collections.abc import Iterable

from moecheck.compare.verdict import CheckResult


def rests_on_tasks(others: Iterable[CheckResult]) -> bool:
    """`others` are the checks that are no tasks."""
    return not any(check.status == "fail" or _vouches(check) for check in others)


def _vouches(check: CheckResult) -> bool:
    """It passed against an oracle or the baseline. A run that agrees with itself may be worse throughout."""
    if not check.is_evidence:
        return False
    if check.name == "golden":
        by_logprobs = "against_baseline" in check.metrics or "against_reference" in check.metrics
        by_texts = check.metrics.get("divergence_rate", {}).get("smallest_failing") is not None
        return by_logprobs or by_texts
    return check.name in ("audit", "trace", "replay")
