from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude
from moecheck.cli.streams import libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags
from moecheck.errors import UsageError

Layers = Annotated[str | None, typer.Option(metavar="N,...", help="Load only these layers, one at a time.")]


@with_target_flags
def audit(
    context: typer.Context,
    layers: Layers = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the forced routing and the choice of rows.")] = 0,
    out: o.Out = None,
    timeout: o.Timeout = None,
    as_json: o.Json = False,
) -> int:
    """Compare every expert with an fp32 oracle, with no baseline."""
    from moecheck.pipeline import gate

    gate.remove_reports(out)
    settings, numbers = o.recipe_of(context), None if layers is None else _parse_layers(layers)
    with libraries_to_stderr():
        verdict = gate.audit(settings, numbers, seed, out, o.supervisor_of(context))
    return conclude(verdict, as_json)


def _parse_layers(text: str) -> list[int]:
    try:
        return sorted({int(part) for part in text.split(",")})
    except ValueError as error:
        raise UsageError(f"--layers takes numbers such as 3,30, not '{text}'.") from error
