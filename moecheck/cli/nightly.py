from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from moecheck.cli import options as o
from moecheck.cli.exits import conclude
from moecheck.cli.streams import libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags
from moecheck.errors import UsageError
from moecheck.reports.command import hide_variable

if TYPE_CHECKING:
    from moecheck.nightly.cells import Cell

History = Annotated[Path, Option(metavar="DIR", help="Where the nights' results are kept.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="For the cells' snapshots. Default: runs/JOB/NIGHT.")]
Job = Annotated[str | None, Option(metavar="NAME", help="This job's name in the history. Default: the recipe's.")]
Night = Annotated[str | None, Option(metavar="NAME", help="The night to start or to resume. Default: the date.")]
RecordMissing = Annotated[bool, Option("--record-missing", help="First record the baselines that are not there.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Spread the cells over this Ray cluster.")]


@with_target_flags
def nightly(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(help="A YAML file with a `matrix`.")],
    history: History,
    out: Out = None,
    job: Job = None,
    night: Night = None,
    record_missing: RecordMissing = False,
    ray: Ray = None,
    only: o.Only = None,
    limit: o.Limit = None,
    data: o.Data = None,
    allow_garbled: o.AllowGarbled = False,
    confirm_run_unsafe_code: o.UnsafeCode = False,
    as_json: o.Json = False,
) -> int:
    """Run a recipe's matrix, and add the results to a history."""
    from moecheck.nightly import night as running
    from moecheck.nightly.here import run_here
    from moecheck.nightly.inputs import night_fingerprint
    from moecheck.nightly.ledger import open_night
    from moecheck.reports.history.tonight import night_verdict
    from moecheck.store.places import RUNS, safe_name

    if out:
        running.remove_junit(out)
    for flag, name in (("--job", job), ("--night", night)):
        if name is not None and safe_name(name) != name:
            raise UsageError(f"{flag} becomes a folder's name. Use letters, digits and . + - _ only.")
    if history.exists() and not history.is_dir():
        raise UsageError(f"{history} is a file. --history takes a folder.")
    cells = _cells(context)
    for cell in cells:
        hide_variable(cell.recipe.target.server.api_key_env)
    job = job or safe_name(cells[0].recipe.name)
    with libraries_to_stderr(), ExitStack() as stack:
        run: running.Run = run_here
        if ray:
            from moecheck.nightly import on_ray

            stack.enter_context(on_ray.connected(ray))
            run = on_ray.run_on_ray
        axes = {cell.name: cell.axes | {"name": cell.given_name} for cell in cells}
        ledger = stack.enter_context(open_night(history, job, night, axes, night_fingerprint(cells)))
        notes = running.record_missing(cells, run) if record_missing else []
        out = out or RUNS / job / ledger.folder.name
        running.run_cells(cells, run, ledger, out)
    results = list(ledger.results.values())
    verdict = night_verdict(history, results, out)
    verdict.notes = [*notes, *verdict.notes]
    running.write_junit(verdict, out)
    code = conclude(verdict, as_json)
    return 2 if code == 125 and any(result.is_broken and result.exit_code == 2 for result in results) else code


def _cells(context: typer.Context) -> list["Cell"]:
    from moecheck.config.loading import load_recipe
    from moecheck.config.server_flags import SERVER_FLAGS
    from moecheck.config.target import Target
    from moecheck.nightly.cells import as_flags, plan_cells
    from moecheck.pipeline.planning import recipe_from

    given = {name: value for name, value in context.params.items() if value}
    # A server's flags are for the cells that start one, which the recipe's own target need not.
    recipe = recipe_from(given["recipe"], context.params | dict.fromkeys(SERVER_FLAGS))
    # The target as it is written: what it defaults to depends on each cell's model.
    recipe = recipe.model_copy(update={"target": load_recipe(given["recipe"]).target})
    passed_on = ("only", "limit", "data", "allow_garbled", "confirm_run_unsafe_code")
    others = as_flags({name: given.get(name) for name in passed_on})
    flags = {name: given[name] for name in (*Target.model_fields, *SERVER_FLAGS) if name in given}
    return plan_cells(recipe, flags, ["run", given["recipe"], *others])
