"""--dry-run, for every command that has it."""

from typing import TYPE_CHECKING

from moecheck.cli.exits import libraries_to_stderr, print_json

if TYPE_CHECKING:
    from moecheck.config.recipe import Recipe


def show_dry_run(recipe: "Recipe", as_json: bool) -> int:
    from moecheck.pipeline import gate
    from moecheck.reports.text import inert

    with libraries_to_stderr():
        commands = gate.dry_run(recipe)
    if as_json:
        print_json({"target": {"requested": recipe.target.portable()}, "commands": commands})
    else:
        print("\n".join(map(inert, commands.split("\n"))))
    return 0
