"""`accept` from start to end: find the baseline that a run would replace, propose the change, and write it."""

from collections.abc import Callable
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

from moecheck.checks.registry import read_snapshot
from moecheck.compare.precision import precision
from moecheck.config.files import SHIPPED
from moecheck.errors import UsageError
from moecheck.pipeline.accepting.proposal import Proposal, failures_against, promote, require_fit, widen
from moecheck.pipeline.baselines import keep_first
from moecheck.reports.command import PLACEHOLDER
from moecheck.reports.files import stored_report
from moecheck.reports.run_report import RunReport
from moecheck.store import places
from moecheck.store.folder import check_destination, is_snapshot, locked, read_manifest, write_snapshot
from moecheck.store.snapshot import Manifest


def accept(
    run: Path,
    *,
    baseline: Path | None = None,
    as_noise: bool = False,
    backend_only: bool = False,
    force: bool = False,
    reason: str = "",
    dry_run: bool = False,
    show: Callable[[Proposal, Path], None] | None = None,
) -> tuple[Proposal, Path]:
    """Returns the change and the baseline's folder. `show` gets both first, even if the run is then refused."""
    if force and not reason.strip():
        raise UsageError('--force needs a reason, which is stored in the baseline. Add --reason "...".')
    snapshot, report = read_snapshot(run), stored_report(run)
    manifest = snapshot.manifest
    if not snapshot.measurements:
        raise UsageError(f"{run} holds no measurement, so there is nothing to accept. Run it again.")
    if backend_only and not manifest.ran.backend:
        raise UsageError("There is no evidence of which backend ran, so --backend-only cannot apply. Drop it.")
    shared = baseline or _baseline_of(run, manifest, report)
    destination = places.for_backend(shared, manifest.ran) if backend_only else shared
    if destination.resolve() == run.resolve():
        raise UsageError(f"{run} is that baseline itself. Give a run's folder.")

    with nullcontext() if dry_run else locked(destination):
        source = _predecessor(destination, shared)
        old = read_snapshot(source) if source else None
        require_fit(old, snapshot)
        if not as_noise:
            proposal = promote(old, snapshot, report.verdict if report else None)
        elif old:
            proposal = widen(old, snapshot)
        else:
            raise UsageError(f"There is no baseline in {destination} to widen. Record one, or name it with --baseline.")
        proposal.still_fails = failures_against(proposal.baseline, snapshot)
        proposal.verdict.baseline = places.shown(source) if source else None
        proposal.verdict.snapshot = str(run)
        if show:
            show(proposal, destination)
        if proposal.objections and not force:
            raise UsageError(f'Not accepted: {"; ".join(proposal.objections)}. To insist, add --force --reason "...".')
        if not dry_run:
            _write(proposal, manifest, reason, destination, source)
    return proposal, destination


def _baseline_of(run: Path, manifest: Manifest, report: RunReport | None) -> Path:
    """The one that judged the run, if that is of its precision; else the usual place."""
    usual = places.baseline_folder(manifest.recipe, manifest.ran)
    named = report.verdict.baseline if report else None
    if not (report and named) or named.endswith(places.IN_THE_PACKAGE) or Path(named) == usual:
        return usual
    ways = [(run / report.baseline_from_here).resolve()] if report.baseline_from_here else []
    for folder in filter(is_snapshot, [*ways, Path(named.removeprefix(f"{PLACEHOLDER}/"))]):
        judged_by = read_manifest(folder)
        if precision(judged_by.ran) != precision(manifest.ran):
            return usual
        # A run may be a stranger's: its word alone leads to nothing but a baseline of its own model.
        if judged_by.role == "baseline" and judged_by.ran.model == manifest.ran.model:
            return folder
    raise UsageError(f"The run was judged against {named}, which is not its baseline here. Name one with --baseline.")


def _predecessor(destination: Path, shared: Path) -> Path | None:
    """A backend's own baseline starts from the shared one, and that from the one in the package."""
    return next(filter(is_snapshot, (destination, shared, SHIPPED / shared)), None)


def _write(proposal: Proposal, run: Manifest, reason: str, destination: Path, source: Path | None) -> None:
    """Call it under the lock that `source` was read under."""
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "as": proposal.role,
        "reason": reason,
        "overrode": proposal.objections,
        "changes": proposal.changes,
        "run": {"created": run.created, "backend": run.ran.backend, **run.environment},
    }
    proposal.baseline.manifest.accepted = [*(read_manifest(source).accepted if source else []), entry]
    check_destination(destination, replace_baseline=True)
    keep_first(destination, succeeds=source)
    write_snapshot(proposal.baseline, destination)
