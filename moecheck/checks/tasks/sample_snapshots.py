"""Two lm-eval runs, each a samples file or a folder of them, checked against each other and made snapshots."""

import os.path
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moecheck.checks.tasks.gated_metrics import Directions, choose_metrics, names_by_task
from moecheck.checks.tasks.known_metrics import known_direction, metric_of
from moecheck.checks.tasks.lm_eval_output import Stated, samples_files, stated_beside, task_name
from moecheck.checks.tasks.replies import Record
from moecheck.checks.tasks.samples import Samples, Scores, read_samples
from moecheck.errors import UsageError
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Manifest, Measurement, Snapshot


@dataclass(frozen=True)
class Side:
    path: Path
    records: list[Record]  # in the order of their documents
    fingerprints: dict[str, str]
    keys: list[str]


@dataclass(frozen=True)
class SamplePair:
    baseline: Side
    candidate: Side
    directions: Directions  # of the metrics of either
    unscored: list[str]


Group = dict[str, SamplePair]  # by task


def snapshots_of_samples(baseline: Path, candidate: Path, metrics: Sequence[str]) -> tuple[Snapshot, Snapshot]:
    groups = _grouped({task: _read_pair(*files) for task, files in _paired_files(baseline, candidate).items()})
    directions = {name: next(iter(group.values())).directions for name, group in groups.items()}
    named = names_by_task(directions, metrics)
    old, new = Snapshot(Manifest()), Snapshot(Manifest())
    for name, group in groups.items():
        gate = choose_metrics(name, directions[name], named[name])
        gate |= {"allowed_drop": 0.0, "expect": None}
        about: dict[str, Any] = {"label": name if len(group) == 1 else f"{name} ({len(group)} tasks)", "samples": True}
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


def _read_pair(baseline_file: Path, candidate_file: Path) -> SamplePair:
    old, new = read_samples(baseline_file), read_samples(candidate_file)
    stated = [stated_beside(baseline_file), stated_beside(candidate_file)]
    known_orders = [each.filters for each in stated] + [list(each.scores) for each in (old, new) if each.names_filters]
    baseline = _side(old, _filter_names(old, known_orders))
    candidate = _side(new, _filter_names(new, known_orders))
    _require_no_gap(baseline, candidate)
    _require_no_gap(candidate, baseline)
    directions = {key: _direction(key, stated) for key in [*candidate.keys, *baseline.keys]}
    return SamplePair(baseline, candidate, directions, sorted(old.unscored | new.unscored))


def _filter_names(samples: Samples, known_orders: list[list[str]]) -> list[str]:
    """A file that does not name its filters has them in the task's order, which another file may tell."""
    if samples.names_filters:
        return list(samples.scores)
    for names in [*known_orders, ["none"]]:
        if len(names) == len(samples.scores):
            return names
    return list(samples.scores)


def _side(samples: Samples, filter_names: list[str]) -> Side:
    records = []
    for id in sorted(samples.fingerprints, key=_position):
        scores: Scores = {}
        for filter_name, by_document in zip(filter_names, samples.scores.values(), strict=True):
            if id not in by_document:
                raise UsageError(
                    f"{samples.path} lacks the row of document {id} for {filter_name}, so it was cut or edited. "
                    "Give the whole file."
                )
            scores |= {f"{metric},{filter_name}": score for metric, score in by_document[id].items()}
        records.append({"id": id, "scores": scores, **samples.replies[id]})
    keys = list(dict.fromkeys(key for record in records for key in record["scores"]))
    if not keys:
        logged = f", only {', '.join(sorted(samples.unscored))} of the whole corpus" if samples.unscored else ""
        raise UsageError(
            f"{samples.path} has no score for single items{logged}. Give the scored samples that --log_samples "
            "writes, or let `moecheck run` measure the task."
        )
    return Side(samples.path, records, samples.fingerprints, keys)


def _require_no_gap(side: Side, other: Side) -> None:
    """A run with --limit ends sooner. Items missing before its end were chosen somehow, and may be the failures."""
    end = _position(side.records[-1]["id"])
    missing = [r["id"] for r in other.records if r["id"] not in side.fingerprints and _position(r["id"]) < end]
    if missing:
        raise UsageError(
            f"{side.path} lacks {len(missing)} documents from before its last one, first {missing[0]}, which "
            f"{other.path} has. Those left may be no fair sample. Give the whole file, or run the task again."
        )


def _position(id: str) -> tuple[int, str]:
    """Orders whole numbers by their value. Several ranks write their documents in no order."""
    return len(id), id


def _direction(key: str, stated: list[Stated]) -> bool | None:
    metric = metric_of(key)
    ways = {each.higher_is_better[metric] for each in stated if metric in each.higher_is_better}
    if not ways:
        return known_direction(key)
    return ways.pop() if len(ways) == 1 else None
