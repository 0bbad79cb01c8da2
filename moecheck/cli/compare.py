from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from moecheck.cli import options as o
from moecheck.cli.exits import print_json, printing_verdict
from moecheck.cli.streams import libraries_to_stderr
from moecheck.errors import UsageError

RecipeName = Annotated[
    str | None, Option(metavar="NAME", help="The recipe whose replay and tasks to run. Default: quick.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for each model's run. Default: under ./runs.")]


def compare(
    context: typer.Context,
    first: Annotated[str, Argument(metavar="ORIGINAL", help="A model's hub id or folder, or a stored run.")],
    candidates: Annotated[
        list[str], Argument(metavar="CANDIDATE...", help="Its quantized checkpoints, or their runs.")
    ],
    recipe: RecipeName = None,
    only: o.Only = None,
    limit: o.Limit = None,
    data: o.Data = None,
    engine: o.EngineName = None,
    server_args: o.ServerArgs = None,
    server_env: o.ServerEnv = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    trust_remote_code: o.TrustRemoteCode = False,
    confirm_run_unsafe_code: o.UnsafeCode = False,
    out: Out = None,
    timeout: o.Timeout = None,
    as_markdown: Annotated[bool, Option("--markdown", help="Print the table as Markdown.")] = False,
    as_json: o.Json = False,
) -> int:
    """Show how much each quantized model loses, and which is best."""
    from moecheck.compare.verdict import EXIT_CODES, without_nan
    from moecheck.pipeline import comparing
    from moecheck.pipeline.planning import recipe_from
    from moecheck.reports.losses import losses_json, losses_markdown, print_losses
    from moecheck.reports.text import for_log

    if as_markdown and as_json:
        raise UsageError("--markdown and --json contradict each other. Drop one.")
    settings = recipe_from(recipe, {**context.params, "model": first})
    with libraries_to_stderr():
        losses = comparing.compare([first, *candidates], settings, out, o.supervisor_of(context))
    with printing_verdict(losses.outcome):
        if as_json:
            print_json(without_nan(losses_json(losses)))
        elif as_markdown:
            print(for_log(losses_markdown(losses)), end="")
        else:
            print_losses(losses)
    return EXIT_CODES[losses.outcome]
