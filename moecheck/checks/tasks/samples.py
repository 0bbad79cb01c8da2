"""One of lm-eval's samples_*.jsonl files: a row for each document and filter."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moecheck.checks.garble import detect, is_stuck
from moecheck.checks.tasks.known_metrics import LOG_PERPLEXITY, PER_ITEM
from moecheck.checks.tasks.replies import Record
from moecheck.config.rows import Row, read_rows
from moecheck.store.snapshot import digest

# Older files, as lm-eval 0.4.5's, do not list their metrics: those are all other fields.
NOT_METRICS = {
    *("doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"),
    *("doc_hash", "prompt_hash", "target_hash"),
}
UNNAMED_FILTER = "filter {}"  # nor do they name their filters, which go by their order

Scores = dict[str, float]


@dataclass
class Samples:
    path: Path
    replies: dict[str, Record] = field(default_factory=dict)  # by document; empty for a log-likelihood task
    fingerprints: dict[str, str] = field(default_factory=dict)  # by document
    scores: dict[str, dict[str, Scores]] = field(default_factory=dict)  # by filter and document
    unscored: set[str] = field(default_factory=set)  # metrics that give no number for one item
    names_filters: bool = True


def is_sample(record: dict[str, Any]) -> bool:
    return "doc_id" in record and "resps" in record


def prompt_and_reply(sample: dict[str, Any]) -> tuple[str, str | None]:
    """No reply for a log-likelihood task."""
    prompt, reply = _first_leaf(sample.get("arguments")), sample["resps"]
    for _ in range(2):
        reply = reply[0] if isinstance(reply, list) and reply else None
    return prompt if isinstance(prompt, str) else "", reply if isinstance(reply, str) else None


def read_samples(path: Path) -> Samples:
    samples = Samples(path)
    responses: dict[str, str] = {}
    times_seen: Counter[str] = Counter()
    for row in read_rows(path):
        sample = row.fields
        if not is_sample(sample):
            raise row.error("is not a scored lm-eval sample. Make the file with --log_samples.")
        id = str(sample["doc_id"])
        times_seen[id] += 1
        if times_seen[id] == 1:
            prompt, reply = prompt_and_reply(sample)
            samples.replies[id] = {} if reply is None else _describe(reply, prompt)
            samples.fingerprints[id] = digest([prompt, sample.get("target")])
        if "filter" in sample:
            filter_name = str(sample["filter"])
        else:
            samples.names_filters, filter_name = False, UNNAMED_FILTER.format(times_seen[id])
            # Every filter of one run is given the same responses.
            if responses.setdefault(id, digest(sample["resps"])) != digest(sample["resps"]):
                raise _repeated(row, id)
        of_filter = samples.scores.setdefault(filter_name, {})
        if id in of_filter:
            raise _repeated(row, id)
        of_filter[id] = _scores(row, samples.unscored)
    return samples


def _repeated(row: Row, id: str) -> Exception:
    return row.error(f"has document {id} a second time. Give the samples of one task and one run.")


def _describe(reply: str, prompt: str) -> Record:
    return {
        "reply": reply,
        "empty": not reply.strip(),
        "garbled": detect(reply, prompt) if reply.strip() else [],
        "stuck": reply if is_stuck(reply, prompt) else None,
    }


def _scores(row: Row, unscored: set[str]) -> Scores:
    listed = row.fields.get("metrics")
    if not (listed and isinstance(listed, list)):
        listed = [name for name in row.fields if name not in NOT_METRICS]
    scores: Scores = {}
    for metric in map(str, listed):
        try:
            score = _item_score(metric, row.fields.get(metric))
        except OverflowError:
            score = {metric: math.inf}
        if not all(map(math.isfinite, score.values())):
            raise row.error("has a score that is NaN or infinite, which cannot be compared. Run that task again.")
        if not score:
            unscored.add(metric)
        scores |= score
    return scores


def _item_score(metric: str, value: Any) -> Scores:
    """Under the name that a run of the task gives it. Empty if the logged value is no score, as a pair of texts is."""
    if isinstance(value, int | float) and metric != "bypass":
        if metric != "perplexity":
            return {metric: float(value)}
        # lm-eval logs the log-likelihood under this name. A number from 1 up can only be a perplexity itself.
        return {LOG_PERPLEXITY: math.log(value) if value >= 1 else -float(value)}
    if not (isinstance(value, list) and value):
        return {}
    if all(isinstance(part, bool) for part in value):  # ifeval's: one for each instruction
        return {PER_ITEM + metric: sum(value) / len(value)}
    if len(value) == 2 and all(isinstance(part, int | float) for part in value) and value[1] > 0:
        nats = -value[0] / value[1]  # a log-likelihood, and the words or bytes that it is of
        if metric == "bits_per_byte":
            return {PER_ITEM + metric: nats / math.log(2)}
        if metric in ("word_perplexity", "byte_perplexity"):
            return {PER_ITEM + metric: math.exp(nats)}
    return {}


def _first_leaf(value: Any) -> Any:
    while isinstance(value, dict | list) and value:
        value = next(iter(value.values() if isinstance(value, dict) else value))
    return value
