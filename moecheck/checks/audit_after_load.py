"""Judging the audit's repeat: what is wrong now, and was right before the server had traffic?"""

from typing import Any

from moecheck.auditor.coverage import Gap
from moecheck.auditor.report import describe_gap, short_ranges
from moecheck.checks.deviations import findings_of, max_error
from moecheck.compare.verdict import CheckResult, named, percent
from moecheck.store.snapshot import Measurement

AFTER_LOAD = "audit-after-load"
REPORTED = ("layers", "experts", "calls", "rows", "parts", "worst_error", "smallest_gain")
PASSED_BEFORE = (
    "These layers passed the audit before the traffic. Look at what changes while a server runs: "
    "the rebalancing of experts, their scales, and buffers that are used again."
)


def judge(name: str, measured: Measurement, first: Measurement | None) -> CheckResult:
    """`first` is the same run's audit."""
    coverage = measured.header.about["coverage"]
    wrong_before = {record["layer"] for record in first.records} if first else set()
    records = [record for record in measured.records if record["layer"] not in wrong_before]
    passed_before = _passed(first, {record["layer"] for record in records})
    findings = findings_of(map(_only_after_load, records) if passed_before else records)
    gaps = [Gap(**gap) for gap in measured.header.about.get("gaps", [])]
    unexpected = [gap for gap in gaps if not gap.is_known]

    metrics = {key: coverage[key] for key in REPORTED}
    metrics["max_error"] = max_error(coverage["worst_error"], findings)
    result = CheckResult(name, "", metrics, findings, gaps=gaps)
    if findings:
        result.summary = f"{named('layer', sorted({record['layer'] for record in records}))} wrong after load"
        result.notes += [PASSED_BEFORE] if passed_before else []
    elif wrong_before:
        return CheckResult(name, "the audit had failed already, and no other layer is wrong now", otherwise="skipped")
    elif unexpected:
        result.summary = describe_gap(unexpected[0], coverage["layers"])
    else:
        result.summary = f"{coverage['experts']} experts match the oracle after load, in {coverage['calls']} calls"
        result.notes.append(_claim(coverage))
    result.notes += [describe_gap(gap, coverage["layers"]) for gap in gaps]
    return result


def _passed(first: Measurement | None, layers: set[int]) -> bool:
    """Whether the first audit came to its end, with a verdict on each of these layers."""
    if first is None or first.header.interruption or not first.header.complete:
        return False
    unexpected = [gap for gap in first.header.about.get("gaps", []) if not gap["is_known"]]
    return not any(layers & set(gap["layers"]) for gap in unexpected)


def _only_after_load(record: dict[str, Any]) -> dict[str, Any]:
    conditions = ["after load"]
    if counts := record["token_counts"]:  # a finding shows its conditions in the place of its sizes
        conditions.append(f"at {short_ranges(counts)} tokens")
    return record | {"conditions": conditions}


def _claim(coverage: dict[str, Any]) -> str:
    sizes = coverage["claims"]["experts"]["token_counts"]
    return (
        f"Covered, by direct calls on seeded rows: {', '.join(coverage['parts'])}. The experts had calls of "
        f"{short_ranges(sizes)} tokens, and none is off by over {percent(coverage['smallest_gain'])}. "
        "Other sizes and unusual calls were not repeated."
    )
