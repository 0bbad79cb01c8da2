from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude, libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags
from moecheck.errors import UsageError


@with_target_flags
def run(
    context: typer.Context,
    recipe: o.RecipeName = None,
    baseline: o.Baseline = None,
    out: o.Out = None,
    only: o.Only = None,
    limit: o.Limit = None,
    data: o.Data = None,
    no_baseline: Annotated[bool, typer.Option("--no-baseline", help="Judge the model against itself alone.")] = False,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Finish every check after a failure.")] = False,
    allow_garbled: o.AllowGarbled = False,
    as_json: o.Json = False,
) -> int:
    """Check a model against its baseline."""
    from moecheck import runner
    from moecheck.checks.judging import judge
    from moecheck.engines import open_engine
    from moecheck.store import folder, places

    if baseline and no_baseline:
        raise UsageError("--baseline and --no-baseline contradict each other. Drop one.")
    settings, out = o.recipe_of(context), out or places.new_run_folder()
    folder.check_destination(out, replace_baseline=False)
    if baseline and baseline.resolve() == out.resolve():
        raise UsageError("--out names the baseline's folder, and no run changes a baseline. Name another.")
    stored = folder.read_snapshot(baseline) if baseline else None
    with libraries_to_stderr():
        engine = open_engine(settings.target)
        if not (baseline or no_baseline or set(settings.checks) == {"audit"}):
            baseline = places.find_baseline(settings.name, engine.ran())
            stored = folder.read_snapshot(baseline)
        snapshot = runner.measure(settings, engine, runner.plan_checks(settings, engine), stored, keep_going)
    folder.write_snapshot(snapshot, out)
    verdict = judge(stored, snapshot)
    verdict.baseline, verdict.snapshot = places.shown(baseline) if baseline else None, str(out)
    return conclude(verdict, as_json)
