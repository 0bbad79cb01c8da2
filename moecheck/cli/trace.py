from typing import Annotated

import typer
from typer import Option

from moecheck.cli import options as o
from moecheck.cli.exits import conclude
from moecheck.cli.streams import libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags

Layers = Annotated[str | None, Option(metavar="N,...", help="Start the server on these layers alone.")]
MaxPosition = Annotated[
    int | None, Option(metavar="N", help="Follow a sequence this long, or to the server's limit. Default: 8192.")
]
RandomWeights = Annotated[
    bool, Option("--random-weights", help="Trace one layer with random weights, from the config.json alone.")
]
Seed = Annotated[int | None, Option(min=0, metavar="N", help="Seeds the requests. Default: 0.")]


@with_target_flags
def trace(
    context: typer.Context,
    recipe: o.RecipeName = None,
    cell: o.CellName = None,
    layers: Layers = None,
    max_position: MaxPosition = None,
    seed: Seed = None,
    requests: o.Requests = None,
    random_weights: RandomWeights = False,
    out: o.Out = None,
    timeout: o.Timeout = None,
    as_json: o.Json = False,
) -> int:
    """Find where and when a server goes wrong, with no baseline.

    Each layer of vLLM's or SGLang's own steps is compared with an fp32 computation on the same inputs.
    """
    from moecheck.config.loading import with_settings
    from moecheck.pipeline import gate
    from moecheck.pipeline.seeding import with_random_weights

    gate.remove_reports(out)
    settings = with_settings(o.recipe_of(context), "trace", {"seed": seed, "max_position": max_position})
    numbers = o.numbers("--layers", layers)
    if random_weights:
        settings = with_random_weights(settings)
    with libraries_to_stderr():
        verdict = gate.inspect("trace", settings, numbers, out, o.supervisor_of(context))
    return conclude(verdict, as_json)
