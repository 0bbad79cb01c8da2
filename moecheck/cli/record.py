from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.dry_run import show_dry_run
from moecheck.cli.exits import conclude
from moecheck.cli.streams import libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags


@with_target_flags
def record(
    context: typer.Context,
    recipe: o.RecipeName = None,
    cell: o.CellName = None,
    baseline: o.Baseline = None,
    only: o.Only = None,
    limit: o.Limit = None,
    data: o.Data = None,
    requests: o.Requests = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the baseline that is there.")] = False,
    dry_run: o.DryRun = False,
    allow_garbled: o.AllowGarbled = False,
    confirm_run_unsafe_code: o.UnsafeCode = False,
    timeout: o.Timeout = None,
    as_json: o.Json = False,
) -> int:
    """Store a run that you trust as the baseline, with its noise."""
    from moecheck.pipeline import recording

    if dry_run:
        return show_dry_run(context, as_json)
    with libraries_to_stderr():
        verdict = recording.record(
            o.recipe_of(context), baseline, force=force, by_name=only is not None, supervisor=o.supervisor_of(context)
        )
    return conclude(verdict, as_json)
