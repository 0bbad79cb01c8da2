import shlex
from pathlib import Path
from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.target_flags import with_target_flags
from moecheck.errors import UsageError


@with_target_flags
def init(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The recipe to write.")] = Path("moecheck.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace the file that is there.")] = False,
) -> int:
    """Write a commented recipe for your model, and its schema for editors."""
    from moecheck.config.schema import schema_text
    from moecheck.config.starter import SCHEMA_FILE, starter_recipe
    from moecheck.reports.text import inert
    from moecheck.store.atomic import locked, write_atomically

    if file.suffix.lower() not in (".yaml", ".yml") or file.is_dir():
        raise UsageError(f"The recipe's file should end in .yaml, unlike {file}. The model goes after --model.")
    target = o.recipe_of(context).target
    recipe = starter_recipe(target, file.parent)
    with locked(file.parent):
        if file.exists() and not force:
            raise UsageError(f"{file} exists. Name another file, or replace it with --force.")
        write_atomically(file.with_name(SCHEMA_FILE), schema_text().encode())
        write_atomically(file, recipe.encode())
    name = inert(shlex.quote(str(file)))
    print(f"Wrote {name}, and {SCHEMA_FILE} beside it for your editor. Next:")
    arguments = f"{name} --trust-remote-code" if target.trust_remote_code else name
    print(f"  moecheck record {arguments}    # once, on a backend that you trust")
    print(f"  moecheck run {arguments}       # after each change; --backend names the kernel to check")
    return 0
