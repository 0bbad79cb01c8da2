from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.dry_run import show_dry_run
from moecheck.cli.exits import conclude, libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags
from moecheck.errors import UsageError


@with_target_flags
def record(
    context: typer.Context,
    recipe: o.RecipeName = None,
    baseline: o.Baseline = None,
    only: o.Only = None,
    limit: o.Limit = None,
    data: o.Data = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the baseline that is there.")] = False,
    dry_run: o.DryRun = False,
    allow_garbled: o.AllowGarbled = False,
    confirm_run_unsafe_code: o.UnsafeCode = False,
    as_json: o.Json = False,
) -> int:
    """Measure a model that you trust, with its noise, and store it as the baseline."""
    from moecheck.pipeline import gate, runner
    from moecheck.pipeline.planning import plan_checks
    from moecheck.store import folder, places
    from moecheck.store.first_baseline import keep_first

    settings = o.recipe_of(context)
    if dry_run:
        return show_dry_run(settings, as_json)
    with libraries_to_stderr(), gate.opened(settings) as engine:
        baseline = baseline or places.baseline_folder(settings.name, engine.ran())
        folder.check_destination(baseline, replace_baseline=force)
        snapshot, verdict = runner.record(settings, engine, plan_checks(settings, engine, only is not None))
    if verdict.outcome != "pass":
        causes = {finding.cause for check in verdict.checks for finding in check.findings}
        hint = " If this model writes so when healthy, pass --allow-garbled." * ("garbled" in causes)
        verdict.notes.append(f"No baseline was recorded.{hint}")
        verdict.notes += filter(None, [gate.keep_logs(settings, engine)])
    elif settings.target.inject and not force:
        raise UsageError("A fault was injected, so no baseline was recorded. Drop --inject, or pass --force.")
    else:
        with folder.locked(baseline):
            if force:
                keep_first(baseline)
            folder.write_baseline(snapshot, baseline, replace=force)
        verdict.notes.append(f"Recorded the baseline in {baseline}.")
        verdict.snapshot = str(baseline)
    return conclude(verdict, as_json)
