from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude, print_json, printing_verdict
from moecheck.cli.streams import libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags

Faults = Annotated[
    str,
    typer.Option(metavar="NAME,...", help="Try only these faults. 'harmless' stands for the changes that must pass."),
]


@with_target_flags
def selftest(
    context: typer.Context,
    recipe: o.RecipeName = None,
    cell: o.CellName = None,
    faults: Faults = "",
    only: o.Only = None,
    timeout: o.Timeout = None,
    as_json: o.Json = False,
) -> int:
    """Inject every known fault, and show which check sees it."""
    from moecheck.compare.verdict import EXIT_CODES
    from moecheck.pipeline import selftest as testing
    from moecheck.reports import selftest as report
    from moecheck.reports.terminal import console, print_verdict, render_table

    names = [name.strip() for name in faults.split(",") if name.strip()]
    with libraries_to_stderr():
        result = testing.selftest(o.recipe_of(context), names, only is not None, o.supervisor_of(context))
    if not result.outcomes:
        return conclude(result.verdict, as_json)
    with printing_verdict(result.outcome):
        if as_json:
            changes = report.as_json(result.outcomes)
            print_json(result.verdict.as_json() | {"verdict": result.outcome, "changes": changes})
        else:
            console().print(render_table(report.as_table(result.outcomes)), report.tally(result.outcomes))
            if result.verdict.outcome != "pass":
                print_verdict(result.verdict)
    return EXIT_CODES[result.outcome]
