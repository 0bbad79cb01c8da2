"""Judging one stored run against another, with no model."""

from collections.abc import Sequence
from pathlib import Path

from moecheck.checks.judging import judge
from moecheck.checks.registry import read_snapshot
from moecheck.checks.tasks.gated_metrics import choose_metrics, names_by_task, stored_directions
from moecheck.checks.tasks.lm_eval_output import samples_files
from moecheck.checks.tasks.sample_snapshots import snapshots_of_samples
from moecheck.compare.verdict import Verdict
from moecheck.errors import UsageError
from moecheck.store.folder import is_snapshot
from moecheck.store.snapshot import Snapshot


def diff(
    baseline: Path, run: Path, reference: Path | None = None, metric: str | Sequence[str] | None = None
) -> Verdict:
    for path in filter(None, (baseline, run, reference)):
        if not path.exists():
            raise UsageError(f"{path} does not exist. Check the path.")
    metrics = [metric] if isinstance(metric, str) else list(metric or ())
    kinds = _kind(baseline), _kind(run)
    if kinds[0] != kinds[1]:
        raise UsageError(f"{baseline} is {kinds[0]}, and {run} is {kinds[1]}. Give two of one kind.")
    if is_snapshot(run):
        stored, candidate = read_snapshot(baseline), read_snapshot(run)
        _gate_only(candidate, metrics)
        verdict = judge(stored, candidate, read_snapshot(reference) if reference else None)
    elif reference:
        raise UsageError("--reference compares logprobs, and lm-eval's samples have none. Drop it.")
    else:
        verdict = judge(*snapshots_of_samples(baseline, run, metrics))
    verdict.require_evidence()
    verdict.baseline, verdict.snapshot = str(baseline), str(run)
    verdict.reference = str(reference) if reference else None
    return verdict


def _kind(path: Path) -> str:
    if path.is_file():
        return "a file"
    if is_snapshot(path):
        return "a snapshot's folder"
    if samples_files(path):
        return "a folder of lm-eval's samples"
    raise UsageError(
        f"{path} is not a snapshot: it has no manifest.json, and none of lm-eval's samples_*.jsonl either. "
        "Name the run's own folder."
    )


def _gate_only(run: Snapshot, metrics: Sequence[str]) -> None:
    """A task that has none of these metrics keeps its own."""
    tasks = {name: each for name, each in run.measurements.items() if each.header.kind == "task" and each.records}
    if metrics and not tasks:
        raise UsageError("--metric names a task's metric, and the run has measured no task. Drop it.")
    directions = {name: stored_directions(measured) for name, measured in tasks.items()}
    for name, named in names_by_task(directions, metrics).items():
        if named:
            tasks[name].header.gate |= choose_metrics(name, directions[name], named)
