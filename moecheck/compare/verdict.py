"""What judging produces. `as_json` is the contract that people's scripts read."""

import math
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from typing import Any, Literal

from moecheck.auditor import coverage
from moecheck.auditor.report import ranges
from moecheck.errors import KernelError, NoVerdict, UsageError, report_bug
from moecheck.store.ran import Ran

Status = Literal["pass", "fail", "error", "skipped"]
EXIT_CODES = {"pass": 0, "fail": 1, "error": 125}
INCONCLUSIVE = "inconclusive"  # a key of the metrics of a task whose items neither fail it nor let it pass


@dataclass
class Finding:
    message: str
    cause: str | None = None
    layers: list[int] | None = None
    experts: list[int] | None = None
    token_counts: list[int] | None = None
    factor: float | None = None
    error: float | None = None
    source: str | None = None  # of an audit's, a trace's or a scan's: the part that is wrong
    ranks: list[int] | None = None  # whose copies are wrong, if not all are
    conditions: list[str] | None = None  # what sets the wrong rows or requests apart from the right ones
    model: str | None = None  # "drafter", if the layers are a drafter's


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]


@dataclass
class SideBySide:
    title: str
    prompt: str
    text: str
    other: str | None
    labels: tuple[str, str] = ("baseline", "candidate")


@dataclass
class CheckResult:
    name: str
    summary: str
    metrics: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    texts: list[SideBySide] = field(default_factory=list)
    otherwise: Status = "pass"  # the status when there is no finding
    could_fail: bool = True  # False if a broken model would have passed too
    gaps: list[coverage.Gap] = field(default_factory=list)

    @property
    def status(self) -> Status:
        status = coverage.status(bool(self.findings), self.gaps)
        return self.otherwise if status == "pass" else status

    @property
    def is_evidence(self) -> bool:
        """It passed, and could have failed."""
        return self.status == "pass" and self.could_fail

    @property
    def is_inconclusive(self) -> bool:
        return self.status == "error" and INCONCLUSIVE in self.metrics

    def as_json(self) -> dict[str, Any]:
        findings = [{key: value for key, value in asdict(f).items() if value not in (None, [])} for f in self.findings]
        shown = {"tables": list(map(asdict, self.tables)), "texts": list(map(asdict, self.texts))}
        head = {"name": self.name, "status": self.status, "could_fail": self.could_fail, "summary": self.summary}
        gaps = list(map(asdict, self.gaps))
        return {**head, "metrics": self.metrics, "findings": findings, "gaps": gaps, "notes": self.notes, **shown}


@dataclass
class Verdict:
    requested: dict[str, Any]
    ran: Ran
    checks: list[CheckResult]
    notes: list[str] = field(default_factory=list)
    baseline: str | None = None
    snapshot: str | None = None
    reference: str | None = None
    # The baseline's version and the run's. None: that one has no such library.
    changed_libraries: dict[str, list[str | None]] = field(default_factory=dict)

    @property
    def outcome(self) -> Literal["pass", "fail", "error"]:
        statuses = {check.status for check in self.checks}
        if "fail" in statuses:
            return "fail"
        if "error" in statuses:
            return "error"
        return "pass" if any(check.is_evidence for check in self.checks) else "error"

    @property
    def is_inconclusive(self) -> bool:
        """Only the want of items keeps it from a verdict."""
        undecided = [check for check in self.checks if check.status in ("fail", "error")]
        return bool(undecided) and all(check.is_inconclusive for check in undecided)

    def require_evidence(self) -> None:
        """Refuse a run in which nothing went wrong, and nothing could have."""
        if any(check.status in ("fail", "error") or check.is_evidence for check in self.checks):
            return
        reasons = (" ".join([f"{check.name}: {check.summary}.", *check.notes[:1]]) for check in self.checks)
        raise UsageError(f"No check could be judged. {'; '.join(reasons)}")

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.outcome]

    def as_json(self) -> dict[str, Any]:
        target = {"requested": self.requested, "ran": self.ran.model_dump()}
        checks = [check.as_json() for check in self.checks]
        extras: dict[str, Any] = {"notes": self.notes, "baseline": self.baseline, "reference": self.reference}
        extras |= {"snapshot": self.snapshot, "changed_libraries": self.changed_libraries}
        return without_nan({"verdict": self.outcome, "target": target, "checks": checks, **extras})


def giving_up(error: Exception) -> tuple[int, str]:
    """The exit code and the message of a run that came to no verdict."""
    if isinstance(error, UsageError):
        return 2, str(error)
    if isinstance(error, KernelError):
        return 1, f"In layer {error.layer}, the backend {error}."
    return 125, str(error) if isinstance(error, NoVerdict) else report_bug(error)


def named(noun: str, numbers: list[int]) -> str:
    return f"{noun}s {ranges(numbers)}" if len(numbers) > 1 else f"{noun} {ranges(numbers)}"


def percent(share: float, digits: int = 2) -> str:
    """Never with an exponent: 0.000047%, 1200%."""
    if not math.isfinite(share):
        return str(share)
    return f"{Decimal(f'{share * 100:.{digits}g}'):f}%"


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
