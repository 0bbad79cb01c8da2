from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude


def scan(
    checkpoint: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    original: o.Original = None,
    revision: o.Revision = None,
    as_json: o.Json = False,
) -> int:
    """Check a checkpoint's weights and scales without running it."""
    from moecheck.pipeline import scanning

    return conclude(scanning.scan(checkpoint, original, revision), as_json)
