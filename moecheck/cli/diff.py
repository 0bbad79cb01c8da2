from pathlib import Path
from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude

Metric = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Gate only this metric or filter; NAME:lower if less is better. Repeatable."),
]


def diff(
    baseline: Annotated[Path, typer.Argument(help="A stored run, or lm-eval's samples_*.jsonl file or folder.")],
    run: Annotated[Path, typer.Argument(help="Another of the same kind.")],
    reference: o.Reference = None,
    metric: Metric = None,
    as_json: o.Json = False,
) -> int:
    """Judge one stored run against another, with no model."""
    from moecheck.pipeline import diffing

    return conclude(diffing.diff(baseline, run, reference, metric), as_json)
