"""The selftest's outcomes as a table and as JSON."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from moecheck.compare.selftest import Outcome
from moecheck.compare.verdict import Table, named

COLUMNS = ("ran", "audit", "trace", "replay", "golden")


def as_table(outcomes: Sequence[Outcome]) -> Table:
    has_trace = any(check.name == "trace" for each in outcomes if each.verdict for check in each.verdict.checks)
    columns, rows = [name for name in COLUMNS if has_trace or name != "trace"], []
    for outcome in outcomes:
        seen = _seen_by(outcome)
        marks = [_mark(check, seen, outcome.change.audit_only and bool(outcome.verdict)) for check in columns]
        rows.append(
            [outcome.change.name, outcome.result, *marks, outcome.change.unsupported_reason or _diagnosis(outcome)]
        )
    return Table("", ["change", "result", *columns, "what it was called"], rows)


def tally(outcomes: Sequence[Outcome]) -> str:
    return ", ".join(f"{count} {result}" for result, count in Counter(o.result for o in outcomes).items())


def as_json(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    return [
        {
            "name": outcome.change.name,
            "kind": outcome.change.kind,
            "harmless": outcome.change.harmless,
            "obstacle": outcome.change.unsupported_reason,
            "audit_only": outcome.change.audit_only,
            "result": outcome.result,
            "seen_by": _seen_by(outcome),
            "checks": outcome.verdict.as_json()["checks"] if outcome.verdict else [],
        }
        for outcome in outcomes
    ]


def _mark(check: str, seen: list[str], audit_only: bool) -> str:
    if check in seen:
        return "x"
    return "not run" if audit_only and check in ("trace", "replay", "golden") else ""


def _seen_by(outcome: Outcome) -> list[str]:
    return [check.name for check in outcome.verdict.checks if check.findings] if outcome.verdict else []


def _diagnosis(outcome: Outcome) -> str:
    checks = outcome.verdict.checks if outcome.verdict else []
    findings = [finding for check in checks for finding in check.findings]
    if not findings:
        return ""
    first = findings[0]
    places = (("layer", first.layers), ("expert", first.experts), ("token count", first.token_counts))
    return "; ".join(
        [first.cause or "distributions changed", *(named(noun, numbers) for noun, numbers in places if numbers)]
    )
