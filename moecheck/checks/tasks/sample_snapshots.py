"""Two lm-eval runs, each a samples file or a folder of them, as snapshots that can be judged."""

import os.path
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moecheck.checks.tasks.gating import choose_metrics, names_by_task
from moecheck.checks.tasks.lm_eval_output import samples_files, task_name
from moecheck.checks.tasks.replies import Record
from moecheck.checks.tasks.sample_pairs import SamplePair, Side, read_pair
from moecheck.errors import UsageError
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Manifest, Measurement, Snapshot

Group = dict[str, SamplePair]  # by task


def snapshots_of_samples(baseline: Path, candidate: Path, metrics: Sequence[str]) -> tuple[Snapshot, Snapshot]:
    groups = _grouped({task: read_pair(*files) for task, files in _paired_files(baseline, candidate).items()})
    directions = {name: next(iter(group.values())).directions for name, group in groups.items()}
    named = names_by_task(directions, metrics)
    old, new = Snapshot(Manifest()), Snapshot(Manifest())
    for name, group in groups.items():
        gate = choose_metrics(name, directions[name], named[name])
        gate |= {"allowed_drop": 0.0, "expect": None}
        about: dict[str, Any] = {"label": name if len(group) == 1 else f"{name} ({len(group)} tasks)"}
        if not named[name]:
            about["unscored"] = sorted({metric for pair in group.values() for metric in pair.unscored})
        for pair in group.values():
            _require_metrics(pair, gate["gated"])
        old.measurements[name] = _measurement({task: pair.baseline for task, pair in group.items()}, gate, about)
        new.measurements[name] = _measurement({task: pair.candidate for task, pair in group.items()}, gate, about)
    return old, new


def _paired_files(baseline: Path, candidate: Path) -> dict[str, tuple[Path, Path]]:
    if candidate.is_file():
        return {task_name(candidate): (baseline, candidate)}
    old, new = samples_files(baseline), samples_files(candidate)
    for folder, missing in ((candidate, old.keys() - new.keys()), (baseline, new.keys() - old.keys())):
        if missing:
            raise UsageError(
                f"{folder} has no samples of {', '.join(sorted(missing))}, which the other folder has. "
                "Give two runs of the same tasks, or name one file of each."
            )
    return {task: (old[task], new[task]) for task in new}


def _grouped(pairs: Mapping[str, SamplePair]) -> dict[str, Group]:
    """Tasks with the same metrics are judged together too, since a small drop shows only in all their items."""
    by_metrics: dict[frozenset[tuple[str, bool | None]], Group] = {}
    for task, pair in pairs.items():
        by_metrics.setdefault(frozenset(pair.directions.items()), {})[task] = pair
    groups: dict[str, Group] = {}
    for group in by_metrics.values():
        name = "+".join(group)
        shared = "_".join(os.path.commonprefix([task.split("_") for task in group]))
        if shared and shared not in groups and shared not in pairs:  # mmlu, for mmlu_anatomy and mmlu_virology
            name = shared
        groups[name] = group
    return groups


def _require_metrics(pair: SamplePair, gated: Sequence[str]) -> None:
    """A file that was cut after its first filter looks whole. A newer lm-eval may add a metric, though."""
    baseline_filters = {key.partition(",")[2] for key in pair.baseline.keys}
    for key in gated:
        if key not in pair.candidate.keys:
            raise _lacking(key, pair.candidate, pair.baseline)
        if key.partition(",")[2] not in baseline_filters:
            raise _lacking(key, pair.baseline, pair.candidate)


def _lacking(key: str, side: Side, other: Side) -> UsageError:
    return UsageError(
        f"{side.path} has no scores for {key}, which {other.path} has. "
        "Give the whole file, or name a metric that both have with --metric."
    )


def _measurement(sides: Mapping[str, Side], gate: dict[str, Any], about: dict[str, Any]) -> Measurement:
    records: list[Record] = []
    items: dict[str, str] = {}
    for task, side in sides.items():
        prefix = f"{task}/" if len(sides) > 1 else ""
        records += [record | {"id": prefix + record["id"]} for record in side.records]
        items |= {prefix + id: fingerprint for id, fingerprint in side.fingerprints.items()}
    header = CheckHeader(kind="task", protocol=CheckProtocol(items=items), gate=gate, about=about, complete=True)
    return Measurement(header, records)
