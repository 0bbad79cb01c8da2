"""A healthy run's distance from the baseline, taken as noise."""

from copy import deepcopy
from typing import Any

from moecheck.checks.judging import judge
from moecheck.checks.replay import noise_between
from moecheck.compare.limits import LABELS, MAX_NOISE, is_too_noisy
from moecheck.compare.precision import arithmetic
from moecheck.compare.verdict import CheckResult
from moecheck.errors import UsageError
from moecheck.pipeline.accepting.proposal import Proposal, failures, objections_to
from moecheck.store.snapshot import Measurement, Snapshot


def widen(old: Snapshot, run: Snapshot) -> Proposal:
    proposal = Proposal("noise", deepcopy(old), judge(old, run), objections=objections_to(run))
    for check in proposal.verdict.checks:
        before, measured = old.measurements.get(check.name), run.measurements.get(check.name)
        if not (before and measured and (seen := _noise_seen(check, before, measured))):
            continue
        header = proposal.baseline.measurements[check.name].header
        header.noise = _wider(header.noise, seen)
        proposal.changes[check.name] = _describe(before.header.noise, header.noise)
        if is_too_noisy(seen, arithmetic(old.manifest.ran)):
            raise UsageError(
                f"The run's {check.name} is over {MAX_NOISE} times the floor from the baseline: too far to be noise. "
                "If the change is meant, accept the run as the baseline, perhaps with --backend-only."
            )
    if not proposal.changes:
        raise UsageError("Only replay and golden have noise, and the run has neither. Run it again with them.")
    if failed := failures(judge(proposal.baseline, run)):
        proposal.objections.insert(0, f"it fails {', '.join(failed)} even with the wider noise")
    return proposal


def _noise_seen(check: CheckResult, before: Measurement, measured: Measurement) -> dict[str, Any]:
    if measured.header.kind == "replay" and not measured.header.repeats and "mean_kl" in check.metrics:
        return noise_between(before, measured)
    distances = [value for name, value in check.metrics.items() if name.startswith("against_")]
    if measured.header.kind == "golden" and distances:
        return {name: max(distance[name] for distance in distances) for name in distances[0]}
    return {}


def _wider(old: Any, seen: Any) -> Any:
    """Noise is numbers, in mappings and in lists by layer."""
    if isinstance(seen, dict):
        return old | {name: _wider(old[name], value) if name in old else value for name, value in seen.items()}
    return list(map(max, old, seen)) if isinstance(seen, list) else max(old, seen)


def _describe(before: dict[str, Any], after: dict[str, Any]) -> str:
    moves = [
        f"{label} {before.get(name, 0):.2g} to {after[name]:.2g}"
        for name, label in (LABELS | {"tie": "near-tie"}).items()
        if after.get(name) != before.get(name)
    ]
    return f"noise widens: {'; '.join(moves)}" if moves else "within the noise already"
