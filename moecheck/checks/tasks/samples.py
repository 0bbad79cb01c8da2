"""lm-eval's samples_*.jsonl files, read as snapshots of one task."""

import math
import re
from pathlib import Path
from typing import Any

from moecheck.checks.garble import detect
from moecheck.config.rows import read_rows
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Manifest, Measurement, Snapshot, digest

# A samples file does not say how a metric is aggregated. These are logged as numbers, but are no item's score.
NOT_SCORES = ("perplexity", "bypass")


def is_sample(record: dict[str, Any]) -> bool:
    return "doc_id" in record and "resps" in record


def prompt_and_reply(sample: dict[str, Any]) -> tuple[str, str | None]:
    """No reply for a log-likelihood task."""
    prompt, reply = _first_leaf(sample.get("arguments")), sample["resps"]
    for _ in range(2):
        reply = reply[0] if isinstance(reply, list) and reply else None
    return prompt if isinstance(prompt, str) else "", reply if isinstance(reply, str) else None


def task_name(path: Path) -> str:
    match = re.fullmatch(r"samples_(.+)_\d{4}-\d\d-\d\dT.*", path.stem)
    return match[1] if match else "task"


def read_samples(path: Path, name: str) -> Snapshot:
    records: dict[str, dict[str, Any]] = {}
    items: dict[str, str] = {}
    for row in read_rows(path):
        sample = row.fields
        scores = _scores(sample) if is_sample(sample) else {}
        if not scores:
            raise row.error("is not a scored lm-eval sample. Make the file with --log_samples.")
        if not all(map(math.isfinite, scores.values())):
            raise row.error("has a score that is NaN or infinite, which cannot be compared. Run that task again.")
        id = str(sample["doc_id"])
        prompt, reply = prompt_and_reply(sample)
        if id not in records:
            records[id] = {"id": id, "scores": {}} | ({} if reply is None else _describe(reply, prompt))
            items[id] = digest([prompt, sample.get("target")])
        if scores.keys() & records[id]["scores"].keys():
            raise row.error(f"has document {id} a second time. Give the samples of one task and one run.")
        records[id]["scores"] |= scores
    metric = next(iter(next(iter(records.values()))["scores"]))
    gate = {"metric": metric, "higher_is_better": True, "allowed_drop": 0.0, "expect": None}
    header = CheckHeader(
        kind="task", protocol=CheckProtocol(items=items), gate=gate, about={"label": name}, complete=True
    )
    return Snapshot(Manifest(), {name: Measurement(header, list(records.values()))})


def _describe(reply: str, prompt: str) -> dict[str, Any]:
    return {"reply": reply, "empty": not reply.strip(), "garbled": detect(reply, prompt) if reply.strip() else []}


def _scores(sample: dict[str, Any]) -> dict[str, float]:
    listed = sample.get("metrics")
    metrics = map(str, listed) if listed and isinstance(listed, list) else ("exact_match", "acc", "acc_norm")
    numeric = (m for m in metrics if isinstance(sample.get(m), int | float) and m not in NOT_SCORES)
    return {f"{metric},{sample.get('filter', 'none')}": float(sample[metric]) for metric in numeric}


def _first_leaf(value: Any) -> Any:
    while isinstance(value, dict | list) and value:
        value = next(iter(value.values() if isinstance(value, dict) else value))
    return value
