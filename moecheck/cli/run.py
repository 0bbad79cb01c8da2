from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.dry_run import show_dry_run
from moecheck.cli.exits import conclude
from moecheck.cli.streams import libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags


@with_target_flags
def run(
    context: typer.Context,
    recipe: o.RecipeName = None,
    cell: o.CellName = None,
    baseline: o.Baseline = None,
    out: o.Out = None,
    only: o.Only = None,
    limit: o.Limit = None,
    data: o.Data = None,
    requests: o.Requests = None,
    no_baseline: Annotated[bool, typer.Option("--no-baseline", help="Run only what needs no baseline.")] = False,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Finish every check after a failure.")] = False,
    reference: o.Reference = None,
    original: o.Original = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume an interrupted run, keeping its finished items.")
    ] = False,
    dry_run: o.DryRun = False,
    allow_garbled: o.AllowGarbled = False,
    confirm_run_unsafe_code: o.UnsafeCode = False,
    timeout: o.Timeout = None,
    as_json: o.Json = False,
) -> int:
    """Check a model against its baseline."""
    from moecheck.pipeline import gate

    if dry_run:
        return show_dry_run(context, as_json)
    gate.remove_reports(out, baseline, reference)
    with libraries_to_stderr():
        verdict = gate.run(
            o.recipe_of(context),
            baseline=baseline,
            reference=reference,
            out=out,
            no_baseline=no_baseline,
            keep_going=keep_going,
            resume=resume,
            by_name=only is not None,
            supervisor=o.supervisor_of(context),
        )
    return conclude(verdict, as_json)
