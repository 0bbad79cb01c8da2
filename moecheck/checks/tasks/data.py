"""A task's data from somewhere other than the hub: the package, or the user's files."""

from pathlib import Path
from typing import Any

from moecheck.checks.tasks.word_problems import word_problems
from moecheck.config.files import PACKAGE, read_records
from moecheck.config.recipe import BUILTIN_DATA
from moecheck.errors import UsageError

Splits = dict[str, list[dict[str, Any]]]

COLUMNS = {"gsm8k": ("question", "answer"), "rouge": ("article", "highlights")}
BUILTIN_LABELS = {
    "gsm8k": "word problems (generated, not gsm8k)",
    "rouge": "articles (model-written, not cnn_dailymail)",
}


def data_label(task: str, data: str | None) -> str:
    """Only the hub's data gives the public benchmark's score."""
    if data is None:
        return "cnn_dailymail" if task == "rouge" else task
    return BUILTIN_LABELS[task] if data == BUILTIN_DATA else f"{task} (local data)"


def read_splits(task: str, data: str, test_split: str, shot_split: str | None) -> Splits:
    if data == BUILTIN_DATA:
        return _builtin(task)
    path = Path(data)
    if not path.exists():
        raise UsageError(f"The data for {task}, {path}, does not exist. Check the path.")
    if path.is_dir():
        return {split: _read(task, path / f"{split}.jsonl") for split in {test_split, shot_split or test_split}}
    if shot_split not in (None, test_split):
        raise UsageError(
            f"{task} takes its shots from {shot_split}.jsonl: give the folder with that and {test_split}.jsonl."
        )
    return {test_split: _read(task, path)}


def _builtin(task: str) -> Splits:
    if task == "gsm8k":
        return {"train": word_problems(64, seed=1), "test": word_problems(2000, seed=2)}
    if task == "rouge":
        return {"test": read_records(PACKAGE / "data/articles.jsonl")}
    raise UsageError(f"There is built-in data only for {' and '.join(BUILTIN_LABELS)}, not for {task}.")


def _read(task: str, path: Path) -> list[dict[str, Any]]:
    records = read_records(path)
    if task not in COLUMNS:
        return records
    for number, record in enumerate(records, start=1):
        for column in COLUMNS[task]:
            if not isinstance(record.get(column), str):
                raise UsageError(f"{path}, item {number}, has no text under '{column}'. It has: {', '.join(record)}.")
    return [{column: record[column] for column in COLUMNS[task]} for record in records]
