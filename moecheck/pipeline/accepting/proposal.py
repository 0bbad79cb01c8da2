"""What accepting a run would do, before anything is written: replace the measurements, or widen the noise."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from moecheck.checks.comparability import finished_checks, require_comparable
from moecheck.checks.golden.replies import GATE as GOLDEN_GATE
from moecheck.checks.judging import judge
from moecheck.checks.protocol import LONG_PROBE
from moecheck.checks.replay import noise_between
from moecheck.compare.limits import LABELS, excess_noise, label
from moecheck.compare.precision import arithmetic, precision
from moecheck.compare.verdict import CheckResult, Verdict
from moecheck.errors import UsageError
from moecheck.store.snapshot import Measurement, Snapshot


@dataclass
class Proposal:
    role: Literal["baseline", "noise"]  # of the run
    baseline: Snapshot  # as it would be
    verdict: Verdict  # on the run, against the baseline as it is
    changes: dict[str, str] = field(default_factory=dict)  # by check
    objections: list[str] = field(default_factory=list)  # which --force overrides
    still_fails: list[str] = field(default_factory=list)  # the checks that the same run would fail next time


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


def failures_against(baseline: Snapshot, run: Snapshot) -> list[str]:
    return _failures(judge(baseline, comparable_part(baseline, run)))


def require_fit(baseline: Snapshot | None, run: Snapshot) -> None:
    """What no reason can override."""
    for name, measurement in run.measurements.items():
        if any(np.isnan(array).any() for array in measurement.arrays.values()):
            raise UsageError(f"The run's '{name}' holds NaN, so it could judge nothing. Accept a healthy run.")
    if baseline:
        require_comparable(baseline, run.manifest.ran, {})
        before, after = (precision(side.manifest.ran) for side in (baseline, run))
        if before != after:
            raise UsageError(f"The baseline is in {before}, and the run in {after}. Name a baseline of that precision.")


def promote(old: Snapshot | None, run: Snapshot, at_the_time: Verdict | None) -> Proposal:
    """The run's measurements in the place of the baseline's."""
    judged = comparable_part(old, run) if old else run
    earlier = old.measurements if old else {}
    garbled = run.manifest.allow_garbled or bool(old and old.manifest.allow_garbled)
    manifest = run.manifest.model_copy(update={"role": "baseline", "allow_garbled": garbled})
    proposal = Proposal("baseline", Snapshot(manifest, dict(earlier)), judge(old, judged))
    proposal.objections = _objections_to(run, proposal.verdict, old)
    proposal.changes = dict.fromkeys(earlier, "kept: the run does not have it")
    finished = [
        name for name, each in run.measurements.items() if each.header.complete and not each.header.interruption
    ]
    if not finished:
        raise UsageError("The run finished no check, so there is nothing to accept. Use `moecheck run --keep-going`.")
    for name, measured in run.measurements.items():
        if name not in finished:
            proposal.changes[name] = f"{'kept' if name in earlier else 'left out'}: the run did not finish it"
            continue
        is_comparable = name in judged.measurements
        proposal.baseline.measurements[name], proposal.changes[name] = _merge(
            earlier.get(name), measured, is_comparable
        )
        if name in earlier and not is_comparable:
            proposal.objections.append(f"{name} was measured another way than the baseline's, so nothing has judged it")
    if old and "replay" in finished and "replay" in judged.measurements:
        proposal.objections += _objections_to_probes(earlier["replay"], run.measurements["replay"])
    if failed := dict.fromkeys([*_failures(proposal.verdict), *(_failures(at_the_time) if at_the_time else [])]):
        proposal.objections.insert(0, f"it fails {', '.join(failed)}")
    return proposal


def widen(old: Snapshot, run: Snapshot) -> Proposal:
    """A healthy run's distance from the baseline, taken as noise."""
    proposal = Proposal("noise", deepcopy(old), judge(old, run))
    proposal.objections = _objections_to(run, proposal.verdict, old)
    for check in proposal.verdict.checks:
        before, measured = old.measurements.get(check.name), run.measurements.get(check.name)
        if not (before and measured and (seen := _noise_seen(check, before, measured))):
            continue
        header = proposal.baseline.measurements[check.name].header
        header.noise = _wider(header.noise, seen)
        proposal.changes[check.name] = _describe(before.header.noise, header.noise)
        if excess := excess_noise(seen, arithmetic(old.manifest.ran)):
            raise UsageError(
                f"The run's {check.name} is too far to be noise: {excess}. "
                "If the change is meant, accept the run as the baseline, perhaps with --backend-only."
            )
    if not proposal.changes:
        raise UsageError("Only replay and golden have noise, and the run has neither. Run it again with them.")
    if failed := _failures(judge(proposal.baseline, run)):
        proposal.objections.insert(0, f"it fails {', '.join(failed)} even with the wider noise")
    return proposal


def _objections_to(run: Snapshot, verdict: Verdict, baseline: Snapshot | None) -> list[str]:
    """Other than a failure."""
    objections = []
    if fault := run.manifest.requested.get("inject"):
        objections.append(f"a fault was injected ({fault})")
    if unfinished := [name for name, measurement in run.measurements.items() if not measurement.header.complete]:
        objections.append(f"it did not finish {', '.join(unfinished)} (`moecheck run --keep-going` would)")
    unjudged = [check.name for check in verdict.checks if check.status == "error"]
    if unjudged := [name for name in unjudged if name not in unfinished]:
        objections.append(f"it has no verdict on {', '.join(unjudged)}")
    expected = finished_checks(baseline) if baseline else []
    if lacking := [name for name in expected if name not in (*finished_checks(run), *unfinished, *unjudged)]:
        objections.append(f"it lacks the baseline's {', '.join(lacking)}")
    return objections


def _objections_to_probes(old: Measurement, new: Measurement) -> list[str]:
    """A run that was not made against this baseline may differ from it in the long probe."""
    had_it, has_it = (LONG_PROBE in side.header.protocol.items for side in (old, new))
    if had_it and not has_it:
        return ["it lacks the baseline's long probe"]
    if has_it and not had_it:
        return [
            "the baseline lacks its long probe, so nothing has judged that (`moecheck record` adds it with its noise)"
        ]
    return []


def _failures(verdict: Verdict) -> list[str]:
    return [check.name for check in verdict.checks if check.status == "fail"]


def _merge(old: Measurement | None, new: Measurement, is_comparable: bool) -> tuple[Measurement, str]:
    merged = Measurement(new.header.model_copy(deep=True), list(new.records), new.arrays)
    needs_noise = new.header.kind in ("replay", "golden") and not (new.header.noise or new.header.repeats)
    if old is None:
        return merged, "added, with no measured noise: `record` measures that" if needs_noise else "added"
    merged.header.noise = new.header.noise or old.header.noise
    if new.header.kind == "task" and is_comparable:
        # A run with --limit must not shrink the baseline.
        kept = [record for record in old.records if record["id"] not in new.header.protocol.items]
        merged.records += kept
        merged.header.protocol.items = old.header.protocol.items | new.header.protocol.items
        replaced = f"{len(new.records)} items replaced"
        return merged, f"{replaced}, {len(kept)} others kept" if kept else replaced
    return merged, "replaced; the baseline's noise is kept" if needs_noise and old.header.noise else "replaced"


def _noise_seen(check: CheckResult, before: Measurement, measured: Measurement) -> dict[str, Any]:
    if measured.header.kind == "replay" and not measured.header.repeats and "mean_kl" in check.metrics:
        return noise_between(before, measured)
    distances = [value for name, value in check.metrics.items() if name.startswith("against_")]
    seen = {}
    if measured.header.kind == "golden" and distances:
        seen = {name: max(distance[name] for distance in distances) for name in GOLDEN_GATE.statistics}
    if rate := check.metrics.get("divergence_rate"):
        seen["divergence_rate"] = rate["value"]
    return seen


def _wider(old: Any, seen: Any) -> Any:
    """Noise is numbers, in mappings and in lists by layer."""
    if isinstance(seen, dict):
        return old | {name: _wider(old[name], value) if name in old else value for name, value in seen.items()}
    return list(map(max, old, seen)) if isinstance(seen, list) else max(old, seen)


def _describe(before: dict[str, Any], after: dict[str, Any]) -> str:
    moves = [
        f"{label(name)} {before.get(name, 0):.2g} to {after[name]:.2g}"
        for name in LABELS
        if after.get(name, 0) != before.get(name, 0)
    ]
    if after.get("layers") != before.get("layers"):
        moves.append("the layers' departures")
    return f"noise widens: {'; '.join(moves)}" if moves else "within the noise already"
