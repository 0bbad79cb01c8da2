from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from moecheck.cli import options as o
from moecheck.cli.exits import print_json
from moecheck.errors import UsageError

if TYPE_CHECKING:
    from moecheck.pipeline.accepting.proposal import Proposal

Baseline = Annotated[Path | None, Option(metavar="DIR", help="The baseline's folder. Default: what judged the run.")]
AsNoise = Annotated[bool, Option("--as-noise", help="Keep the baseline, and widen its noise with this healthy run.")]
BackendOnly = Annotated[bool, Option("--backend-only", help="Give the run's backend a baseline of its own.")]
Force = Annotated[bool, Option("--force", help="Accept a failed, unfinished or fault-injected run. Needs --reason.")]
Reason = Annotated[str, Option(metavar="TEXT", help="Why. It is stored in the baseline.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")]


def accept(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    baseline: Baseline = None,
    as_noise: AsNoise = False,
    backend_only: BackendOnly = False,
    force: Force = False,
    reason: Reason = "",
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> int:
    """Show what would change, then make a run the baseline."""
    from moecheck.pipeline.accepting.destination import baseline_of, carry_out, predecessor
    from moecheck.pipeline.accepting.promotion import promote
    from moecheck.pipeline.accepting.proposal import require_fit
    from moecheck.pipeline.accepting.widening import widen
    from moecheck.reports.files import stored_report
    from moecheck.store import folder, places

    if force and not reason.strip():
        raise UsageError('--force needs a reason, which is stored in the baseline. Add --reason "...".')
    snapshot, report = folder.read_snapshot(run), stored_report(run)
    manifest = snapshot.manifest
    if not snapshot.measurements:
        raise UsageError(f"{run} holds no measurement, so there is nothing to accept. Run it again.")
    if backend_only and not manifest.ran.get("backend"):
        raise UsageError("There is no evidence of which backend ran, so --backend-only cannot apply. Drop it.")
    shared = baseline or baseline_of(run, manifest, report)
    destination = places.for_backend(shared, manifest.ran) if backend_only else shared
    if destination.resolve() == run.resolve():
        raise UsageError(f"{run} is that baseline itself. Give a run's folder.")
    with nullcontext() if dry_run else folder.locked(destination):
        source = predecessor(destination, shared)
        old = folder.read_snapshot(source) if source else None
        require_fit(old, snapshot)
        if as_noise and not old:
            raise UsageError(f"There is no baseline in {destination} to widen. Record one, or name it with --baseline.")
        at_the_time = report.verdict if report else None
        proposal = widen(old, snapshot) if old and as_noise else promote(old, snapshot, at_the_time)
        proposal.verdict.baseline, proposal.verdict.snapshot = places.shown(source) if source else None, str(run)
        if not as_json:
            _show(proposal, destination)
        if proposal.objections and not force:
            raise UsageError(f'Not accepted: {"; ".join(proposal.objections)}. To insist, add --force --reason "...".')
        if not dry_run:
            carry_out(proposal, manifest, reason, destination, source)
    if as_json:
        done = {"accepted": not dry_run, "baseline": str(destination), "changes": proposal.changes}
        print_json(proposal.verdict.as_json() | {"verdict": "pass", **done, "overrode": proposal.objections})
    else:
        print("\nNothing was changed, as --dry-run asks." if dry_run else "\nAccepted.")
    return 0


def _show(proposal: "Proposal", destination: Path) -> None:
    from moecheck.compare.verdict import Table
    from moecheck.reports.terminal import print_verdict, printing, render_table
    from moecheck.reports.text import plain

    if proposal.verdict.checks:
        print_verdict(proposal.verdict)
    with printing() as out:
        out.print()
        out.print(plain(f"What changes in {destination}:", "bold"), soft_wrap=True)
        out.print(render_table(Table("", ["check", "change"], [list(pair) for pair in proposal.changes.items()])))
