"""Two lm-eval runs' samples of one task, checked against each other and brought into the same terms."""

from dataclasses import dataclass
from pathlib import Path

from moecheck.checks.tasks.gating import Directions
from moecheck.checks.tasks.known_metrics import known_direction, metric_of
from moecheck.checks.tasks.lm_eval_output import Stated, stated_beside
from moecheck.checks.tasks.replies import Record
from moecheck.checks.tasks.samples import Samples, Scores, read_samples
from moecheck.errors import UsageError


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


def read_pair(baseline_file: Path, candidate_file: Path) -> SamplePair:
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
