from typing import Annotated

import typer
from typer import Option

from moecheck.cli import options as o
from moecheck.cli.exits import conclude
from moecheck.cli.streams import libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags

Layers = Annotated[
    str | None, Option(metavar="N,...", help="Load only these layers. A server is started on them alone.")
]
Tokens = Annotated[str | None, Option(metavar="N,...", help="Also try calls of these sizes, in every layer.")]
Tolerance = Annotated[
    float | None, Option(metavar="X", help="Allow each output row this relative error, such as 0.01.")
]
ExpertTp = Annotated[int | None, Option(metavar="N", help="Cut each expert's width into N shards, as servers do.")]
RandomWeights = Annotated[
    bool, Option("--random-weights", help="Audit one layer with random weights, from the config.json alone.")
]
Seed = Annotated[
    int | None, Option(min=0, metavar="N", help="Seeds the forced routing and the choice of rows. Default: 0.")
]


@with_target_flags
def audit(
    context: typer.Context,
    recipe: o.RecipeName = None,
    cell: o.CellName = None,
    layers: Layers = None,
    tokens: Tokens = None,
    tolerance: Tolerance = None,
    expert_tp: ExpertTp = None,
    seed: Seed = None,
    random_weights: RandomWeights = False,
    original: o.Original = None,
    out: o.Out = None,
    timeout: o.Timeout = None,
    as_json: o.Json = False,
) -> int:
    """Find the wrong layer and expert, with no baseline.

    Each MoE block is compared with an oracle: a plain fp32 computation from the checkpoint's weights.
    """
    from moecheck.config.loading import with_settings
    from moecheck.pipeline import gate
    from moecheck.pipeline.seeding import with_random_weights

    gate.remove_reports(out)
    flags = {"seed": seed, "tolerance": tolerance, "tokens": o.numbers("--tokens", tokens), "expert_tp": expert_tp}
    settings, numbers = with_settings(o.recipe_of(context), "audit", flags), o.numbers("--layers", layers)
    if random_weights:
        settings = with_random_weights(settings)
    with libraries_to_stderr():
        verdict = gate.inspect("audit", settings, numbers, out, o.supervisor_of(context))
    return conclude(verdict, as_json)
