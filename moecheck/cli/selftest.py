from contextlib import closing
from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude, libraries_to_stderr, print_json
from moecheck.cli.target_flags import with_target_flags
from moecheck.errors import UsageError

CHECKS = ["audit", "replay", "golden"]
Faults = Annotated[str, typer.Option(metavar="NAME,...", help="Try only these faults; 'harmless' names the rest.")]


@with_target_flags
def selftest(context: typer.Context, faults: Faults = "", only: o.Only = None, as_json: o.Json = False) -> int:
    """Inject every known fault, and show which check sees it."""
    from moecheck.compare.selftest import judge_outcomes
    from moecheck.compare.verdict import EXIT_CODES
    from moecheck.engines import open_engine
    from moecheck.pipeline import runner
    from moecheck.pipeline import selftest as testing
    from moecheck.pipeline.planning import plan_checks
    from moecheck.reports import selftest as report
    from moecheck.reports.terminal import console, render_table

    settings = o.recipe_of(context)
    settings = settings.model_copy(update={"checks": settings.checks if only else CHECKS, "allow_garbled": True})
    if settings.target.inject or set(settings.checks) - set(CHECKS):
        raise UsageError(f"selftest injects its own faults, and runs only {', '.join(CHECKS)}. Drop the flag.")
    names = [name.strip() for name in faults.split(",") if name.strip()]
    with libraries_to_stderr(), closing(open_engine(settings.target)) as engine:
        testing.choose_changes(engine, None, names)  # a wrong name is refused before the long work
        plans = plan_checks(settings, engine, by_name=only is not None)
        baseline, verdict = runner.record(settings, engine, plans)
        changes = testing.choose_changes(engine, baseline, names) if verdict.outcome == "pass" else []
        outcomes = []
        for outcome in testing.try_changes(settings, engine, plans, baseline, changes):
            outcomes.append(outcome)
            print(f"[{len(outcomes)}/{len(changes)}] {outcome.change.name}: {outcome.result}", flush=True)
    if verdict.outcome != "pass":
        verdict.notes.append("The target does not pass as it is, so no fault was tried.")
        return conclude(verdict, as_json)
    overall = judge_outcomes(outcomes)
    if as_json:
        print_json(verdict.as_json() | {"verdict": overall, "changes": report.as_json(outcomes)})
    else:
        console().print(render_table(report.as_table(outcomes)), report.tally(outcomes))
    return EXIT_CODES[overall]
