"""Which of a task's metrics are gated, and which way is better. A metric's key is `metric,filter`, as in lm-eval."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moecheck.checks.tasks.known_metrics import LOG_PERPLEXITY, known_direction, metric_of
from moecheck.errors import UsageError, unknown_name
from moecheck.store.snapshot import Measurement

Directions = dict[str, bool | None]  # key -> whether higher is better; None if that is not known

STATED = {"higher": True, "lower": False}  # as in `wer:lower`


def choose_metrics(task: str, directions: Directions, names: Sequence[str]) -> dict[str, Any]:
    """The fields of a stored gate for the metrics that are named, or for all if none is."""
    directions = dict(directions)
    gated = [] if names else list(directions)
    for text in names:
        name, stated = _split(text)
        keys = _matching(name, directions)
        if not keys:
            raise unknown_name(f"metric of {task}", name, directions)
        if stated is not None:
            directions |= dict.fromkeys(keys, stated)
        gated += [key for key in keys if key not in gated]
    if unknown := [key for key in gated if directions[key] is None]:
        raise unknown_direction(task, unknown[0])
    return {"metric": gated[0], "higher_is_better": directions[gated[0]], "gated": gated, "directions": directions}


def names_by_task(directions: Mapping[str, Directions], names: Sequence[str]) -> dict[str, list[str]]:
    """For each task, those of `names` that it has. Each name must be some task's."""
    keys = {key for of_task in directions.values() for key in of_task}
    for text in names:
        name = _split(text)[0]
        if not _matching(name, keys):
            raise unknown_name("metric", name, keys)
    return {
        task: [text for text in names if _matching(_split(text)[0], of_task)] for task, of_task in directions.items()
    }


def stored_directions(measured: Measurement) -> Directions:
    """Of every metric. An older snapshot states only one, and the others' names must tell."""
    gate = measured.header.gate
    if "directions" in gate:
        return gate["directions"]
    directions: Directions = {}
    for key in [gate["metric"], *score_keys(measured)]:
        is_stated = metric_of(key) == metric_of(gate["metric"]) and gate["higher_is_better"] is not None
        directions[key] = gate["higher_is_better"] if is_stated else known_direction(key)
    return directions


def gated_directions(measured: Measurement) -> Directions:
    gate, directions = measured.header.gate, stored_directions(measured)
    if "gated" in gate:
        return {key: directions[key] for key in gate["gated"]}
    # An older snapshot does not say whether its one metric was named. Any but the first must have been.
    if score_keys(measured)[:1] == [gate["metric"]]:
        return directions
    return {gate["metric"]: directions[gate["metric"]]}


def score_keys(measured: Measurement) -> list[str]:
    return list(dict.fromkeys(key for record in measured.records for key in record["scores"]))


def short_name(key: str, gated: Iterable[str]) -> str:
    """As little of the key as tells it from the others."""
    metric, _, filter_name = key.partition(",")
    if filter_name == "none":
        return metric
    return filter_name if all(other.partition(",")[0] == metric for other in gated) else key


def unknown_direction(task: str, key: str) -> UsageError:
    metric = metric_of(key)
    return UsageError(
        f"It is not known whether a higher or a lower {metric} is better in {task}. Say which, or name another metric, "
        f"with `moecheck diff --metric` or the recipe's `metric`: {metric}:higher or {metric}:lower. "
        "For lm-eval's samples, its results_*.json beside them tells too."
    )


def _split(text: str) -> tuple[str, bool | None]:
    name, colon, direction = text.rpartition(":")
    if colon and direction in STATED:
        return name, STATED[direction]
    return text, None


def _matching(name: str, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if name in _spellings(key)]


def _spellings(key: str) -> set[str]:
    """A key goes by its metric, by its filter, or by both; and its metric by our name or lm-eval's."""
    own, _, filter_name = key.partition(",")
    metrics = {own, "perplexity" if own == LOG_PERPLEXITY else metric_of(key)}
    return {filter_name, *metrics, *(f"{metric},{filter_name}" for metric in metrics)}
