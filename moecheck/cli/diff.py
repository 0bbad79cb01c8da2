from pathlib import Path
from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude


def diff(
    baseline: Annotated[Path, typer.Argument(help="A snapshot's folder, or an lm-eval samples_*.jsonl file.")],
    run: Annotated[Path, typer.Argument(help="Another of the same kind.")],
    reference: o.Reference = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="Gate this metric alone. Default: all.")] = None,
    as_json: o.Json = False,
) -> int:
    """Judge one stored run against another, with no model."""
    from moecheck.pipeline import diffing

    return conclude(diffing.diff(baseline, run, reference, metric), as_json)
