"""Which baseline a run would replace, and replacing it."""

from datetime import UTC, datetime
from pathlib import Path

from moecheck.compare.precision import precision
from moecheck.config.files import SHIPPED
from moecheck.errors import UsageError
from moecheck.pipeline.accepting.proposal import Proposal
from moecheck.reports.run_report import RunReport
from moecheck.store import places
from moecheck.store.first_baseline import keep_first
from moecheck.store.folder import check_destination, is_snapshot, read_manifest, write_snapshot
from moecheck.store.snapshot import Manifest


def baseline_of(run: Path, manifest: Manifest, report: RunReport | None) -> Path:
    """The one that judged the run, if that is of its precision; else the usual place."""
    usual = places.baseline_folder(manifest.recipe, manifest.ran)
    named = report.verdict.baseline if report else None
    if not (report and named) or named.endswith(places.IN_THE_PACKAGE) or Path(named) == usual:
        return usual
    ways = [(run / report.baseline_from_here).resolve()] if report.baseline_from_here else []
    for folder in filter(is_snapshot, [*ways, Path(named)]):
        theirs = read_manifest(folder)
        if precision(theirs.ran) != precision(manifest.ran):
            return usual
        # A run may be a stranger's: its word alone leads to nothing but a baseline of its own model.
        if theirs.role == "baseline" and theirs.ran.get("model") == manifest.ran.get("model"):
            return folder
    raise UsageError(f"The run was judged against {named}, which is not its baseline here. Name one with --baseline.")


def predecessor(destination: Path, shared: Path) -> Path | None:
    """A backend's own baseline starts from the shared one, and that from the one in the package."""
    return next(filter(is_snapshot, (destination, shared, SHIPPED / shared)), None)


def carry_out(proposal: Proposal, run: Manifest, reason: str, destination: Path, source: Path | None) -> None:
    """Call it under the lock that `source` was read under."""
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "as": proposal.role,
        "reason": reason,
        "overrode": proposal.objections,
        "changes": proposal.changes,
        "run": {"created": run.created, "backend": run.ran.get("backend"), **run.environment},
    }
    proposal.baseline.manifest.accepted = [*(read_manifest(source).accepted if source else []), entry]
    check_destination(destination, replace_baseline=True)
    keep_first(destination, succeeds=source)
    write_snapshot(proposal.baseline, destination)
