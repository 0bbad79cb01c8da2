from contextlib import closing
from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude, libraries_to_stderr
from moecheck.cli.target_flags import with_target_flags
from moecheck.errors import UsageError

Layers = Annotated[str | None, typer.Option(metavar="N,...", help="Load only these layers, one at a time.")]


@with_target_flags
def audit(
    context: typer.Context,
    layers: Layers = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the forced routing and the choice of rows.")] = 0,
    out: o.Out = None,
    as_json: o.Json = False,
) -> int:
    """Hold every expert against an fp32 oracle, with no baseline."""
    from moecheck import runner
    from moecheck.checks.audit import AuditPlan
    from moecheck.checks.judging import judge
    from moecheck.config.recipe import AuditSettings
    from moecheck.engines import open_engine
    from moecheck.store import folder, places

    settings = o.recipe_of(context).model_copy(update={"checks": ["audit"], "audit": AuditSettings(seed=seed)})
    numbers = None if layers is None else _parse_layers(layers)
    destination = out or places.new_run_folder()
    folder.check_destination(destination, replace_baseline=False)
    with libraries_to_stderr(), closing(open_engine(settings.target)) as engine:
        snapshot = runner.measure(settings, engine, {"audit": AuditPlan(settings, engine, numbers)}, None)
    verdict = judge(None, snapshot)
    if out or snapshot.measurements["audit"].attachments:
        folder.write_snapshot(snapshot, destination)
        verdict.snapshot = str(destination)
    return conclude(verdict, as_json)


def _parse_layers(text: str) -> list[int]:
    try:
        return sorted({int(part) for part in text.split(",")})
    except ValueError as error:
        raise UsageError(f"--layers takes numbers such as 3,30, not '{text}'.") from error
