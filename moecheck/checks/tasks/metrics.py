"""lm-eval's metrics as one number an item, which is what a paired test needs."""

from collections.abc import Mapping, Sequence
from typing import Any

from moecheck.errors import UsageError, unknown_name


def item_scores(task: Any, values: Mapping[str, Any]) -> dict[str, float]:
    combine = task.aggregation()
    return {name: float(combine[metric]([values[metric]])) for metric, name in _names(task).items() if metric in values}


def gated_metric(task_name: str, tasks: Sequence[Any], wanted: str | None) -> dict[str, Any]:
    """The first metric and filter, unless the recipe names another by either or both."""
    per_task = [
        {f"{name},{chain.name}": metric for metric, name in _names(task).items() for chain in task._filters}
        for task in tasks
    ]
    known = {key: metric for key, metric in per_task[0].items() if all(key in keys for keys in per_task)}
    if not known:
        raise UsageError(f"The tasks of {task_name} have no metric in common. Name them one by one.")
    key = next((key for key, metric in known.items() if wanted in (None, key, metric, *key.split(","))), None)
    if key is None:
        raise unknown_name(f"metric of {task_name}", str(wanted), known)
    return {"metric": key, "higher_is_better": tasks[0].higher_is_better().get(known[key], True)}


def _names(task: Any) -> dict[str, str]:
    """The metrics that are means over items. If there is none, those of a corpus (BLEU, perplexity), item by item."""
    combine = task.aggregation()
    means = {metric: metric for metric in combine if combine[metric].__name__ in ("mean", "nanmean")}
    return means or {metric: f"per-item {metric}" for metric in combine}
