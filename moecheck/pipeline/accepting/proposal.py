"""What accepting a run would do, before anything is written."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from moecheck.checks.comparability import require_comparable
from moecheck.compare.precision import precision
from moecheck.compare.verdict import Verdict
from moecheck.errors import UsageError
from moecheck.store.snapshot import Snapshot


@dataclass
class Proposal:
    role: Literal["baseline", "noise"]  # of the run
    baseline: Snapshot  # as it would be
    verdict: Verdict  # on the run, against the baseline as it is
    changes: dict[str, str] = field(default_factory=dict)  # by check
    objections: list[str] = field(default_factory=list)  # which --force overrides


def comparable_part(baseline: Snapshot, run: Snapshot) -> Snapshot:
    """The run, less the checks that this baseline cannot judge."""
    part = Snapshot(run.manifest)
    for name, measurement in run.measurements.items():
        try:
            require_comparable(baseline, run.manifest.ran, {name: measurement.header})
        except UsageError:
            continue
        if measurement.header.repeats in (None, *part.measurements):
            part.measurements[name] = measurement
    return part


def require_fit(baseline: Snapshot | None, run: Snapshot) -> None:
    """What no reason can override."""
    for name, measurement in run.measurements.items():
        if any(np.isnan(array).any() for array in measurement.arrays.values()):
            raise UsageError(f"The run's '{name}' holds NaN, so it could judge nothing. Accept a healthy run.")
    if baseline:
        require_comparable(baseline, run.manifest.ran, {})
        theirs, ours = (precision(side.manifest.ran) for side in (baseline, run))
        if theirs != ours:
            raise UsageError(f"The baseline is in {theirs}, and the run in {ours}. Name a baseline of that precision.")


def objections_to(run: Snapshot) -> list[str]:
    """Whatever its verdict."""
    objections = []
    if fault := run.manifest.requested.get("inject"):
        objections.append(f"a fault was injected ({fault})")
    if unfinished := [name for name, measurement in run.measurements.items() if not measurement.header.complete]:
        objections.append(f"it did not finish {', '.join(unfinished)} (`run --keep-going` goes on after a failure)")
    return objections


def failures(verdict: Verdict) -> list[str]:
    return [check.name for check in verdict.checks if check.status == "fail"]
