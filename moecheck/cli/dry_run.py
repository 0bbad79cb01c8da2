"""--dry-run, for every command that has it."""

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import print_json
from moecheck.cli.streams import libraries_to_stderr


def show_dry_run(context: typer.Context, as_json: bool) -> int:
    from moecheck.pipeline import gate
    from moecheck.reports.text import inert

    recipe = o.recipe_of(context)
    with libraries_to_stderr():
        commands = gate.dry_run(recipe, o.supervisor_of(context))
    if as_json:
        print_json({"target": {"requested": recipe.target.portable()}, "commands": commands})
    else:
        print("\n".join(map(inert, commands.split("\n"))))
    return 0
