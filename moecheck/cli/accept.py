from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from moecheck.cli import options as o
from moecheck.cli.exits import print_json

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
    from moecheck.pipeline.accepting import acceptance
    from moecheck.reports.text import inert

    proposal, destination = acceptance.accept(
        run,
        baseline=baseline,
        as_noise=as_noise,
        backend_only=backend_only,
        force=force,
        reason=reason,
        dry_run=dry_run,
        show=None if as_json else _show,
    )
    if as_json:
        done = {"accepted": not dry_run, "baseline": str(destination), "changes": proposal.changes}
        done |= {"overrode": proposal.objections, "still_fails": proposal.still_fails}
        print_json(proposal.verdict.as_json() | {"verdict": "pass", **done})
    else:
        print(f"\n{inert(_outcome(proposal, dry_run))}")
    return 0


def _outcome(proposal: "Proposal", dry_run: bool) -> str:
    if not proposal.still_fails:
        return "Nothing was changed, as --dry-run asks." if dry_run else "Accepted."
    done = "Nothing was changed, as --dry-run asks. With this change" if dry_run else "The baseline was changed, but"
    return (
        f"{done} the same run would still fail {', '.join(proposal.still_fails)}. No baseline excuses a wrong kernel, "
        "a wrong checkpoint or a model that disagrees with itself, and none takes over a check that did not finish."
    )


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
