"""lm-eval's metrics as one number an item, which is what a paired test needs."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

from moecheck.checks.tasks.gated_metrics import Directions
from moecheck.checks.tasks.known_metrics import LOG_PERPLEXITY, PER_ITEM, known_direction
from moecheck.errors import UsageError

MEANS = ("mean", "nanmean")
MEANINGLESS_ON_ONE_ITEM = ("f1_score", "matthews_corrcoef", "bypass_agg")


def item_scores(task: Any, values: Mapping[str, Any]) -> dict[str, float]:
    """From what the task's `process_results` gave for one item."""
    scores = {}
    for name, metric in _names(task).items():
        if metric in values and (score := _score(task, name, metric, values[metric])) is not None:
            scores[name] = score
    return scores


def task_directions(task: Any, produced: Collection[str] | None) -> Directions:
    """Every key of one task. `produced` has the metrics that grading was seen to give, if it was tried."""
    stated = task.higher_is_better()
    directions: Directions = {}
    for name, metric in _names(task).items():
        if produced is None or metric in produced:
            direction = known_direction(name) if stated.get(metric) is None else bool(stated[metric])
            directions |= {f"{name},{chain.name}": direction for chain in task._filters}
    return directions


def group_directions(group: str, per_task: Sequence[Directions]) -> Directions:
    """Every key of any task, and first those that all of them have."""
    merged: Directions = {}
    for directions in per_task:
        for key, direction in directions.items():
            if merged.setdefault(key, direction) != direction:
                raise UsageError(f"The tasks of {group} disagree on whether a higher {key} is better. Name each task.")
    if not merged:
        raise UsageError(f"{group} has no metric, so no score could fall. Give it a metric_list.")
    common = {key: merged[key] for key in merged if all(key in directions for directions in per_task)}
    return common | merged


def unscored_metrics(task: Any) -> list[str]:
    scored = _names(task).values()
    return [metric for metric in _aggregations(task) if metric not in scored]


def _aggregations(task: Any) -> dict[str, str]:
    """A metric that is a function, beside a `process_results` of the task's own, is never given a value."""
    return {metric: combine.__name__ for metric, combine in task.aggregation().items() if isinstance(metric, str)}


def _has_means(task: Any) -> bool:
    return any(aggregation in MEANS for aggregation in _aggregations(task).values())


def _names(task: Any) -> dict[str, str]:
    """Our name -> lm-eval's. First the means over items, then those of a corpus (BLEU, perplexity), item by item."""
    aggregations = _aggregations(task)
    names = {metric: metric for metric, aggregation in aggregations.items() if aggregation in MEANS}
    has_means = bool(names)
    for metric, aggregation in aggregations.items():
        if not has_means or aggregation not in (*MEANS, *MEANINGLESS_ON_ONE_ITEM, "perplexity"):
            names[PER_ITEM + metric] = metric
        if aggregation == "perplexity":  # which varies so much from item to item that one outlier hides all others
            names[LOG_PERPLEXITY] = metric
    return names


def _score(task: Any, name: str, metric: str, value: Any) -> float | None:
    combine = task.aggregation()[metric]
    if name == LOG_PERPLEXITY:
        return -float(value)
    if combine.__name__ == "nanmean" and math.isnan(value):  # the task's way to leave an item out
        return None
    if combine.__name__ in MEANS or not _has_means(task):
        return float(combine([value]))
    # A task's own aggregation of texts may load a model at every call.
    if not (combine.__module__ == "lm_eval.api.metrics" or _is_numbers(value)):
        return None
    try:
        return float(combine([value]))
    except (ArithmeticError, TypeError, ValueError):  # it needs more than one item; the verdict notes the gap
        return None


def _is_numbers(value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return all(isinstance(part, Real) for part in parts)
