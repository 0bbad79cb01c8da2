from pathlib import Path
from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import conclude
from moecheck.errors import UsageError


def diff(
    baseline: Annotated[Path, typer.Argument(help="A snapshot's folder, or an lm-eval samples_*.jsonl file.")],
    run: Annotated[Path, typer.Argument(help="Another of the same kind.")],
    as_json: o.Json = False,
) -> int:
    """Judge one stored run against another, with no model."""
    from moecheck.checks.judging import judge
    from moecheck.store.folder import read_snapshot

    for path in (baseline, run):
        if not path.exists():
            raise UsageError(f"{path} does not exist. Check the path.")
    if baseline.is_file() != run.is_file():
        raise UsageError("One is a file and one a folder. Give two snapshot folders, or two lm-eval samples files.")
    if run.is_file():
        from moecheck.checks.tasks.samples import read_samples, task_name

        verdict = judge(read_samples(baseline, task_name(run)), read_samples(run, task_name(run)))
    else:
        verdict = judge(read_snapshot(baseline), read_snapshot(run))
    verdict.baseline, verdict.snapshot = str(baseline), str(run)
    return conclude(verdict, as_json)
