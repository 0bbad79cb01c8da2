"""A task's data from somewhere other than the hub: the package, or the user's files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moecheck.checks.tasks.columns import as_documents
from moecheck.checks.tasks.word_problems import word_problems
from moecheck.config.files import PACKAGE, read_records
from moecheck.config.recipe import BUILTIN_DATA
from moecheck.config.rows import READERS, read_rows
from moecheck.errors import UsageError

Splits = dict[str, list[dict[str, Any]]]

BUILTIN_LABELS = {
    "gsm8k": "word problems (generated, not gsm8k)",
    "rouge": "articles (model-written, not cnn_dailymail)",
}


def data_label(task: str, data: str | None) -> str:
    """Only the hub's data gives the public benchmark's score."""
    if data is None:
        return "cnn_dailymail" if task == "rouge" else task
    return BUILTIN_LABELS[task] if data == BUILTIN_DATA else f"{task} (local data)"


def read_splits(
    task: str, data: str, test_split: str, shot_split: str | None, config: Mapping[str, Any] | None = None
) -> Splits:
    """`config` is the task's lm-eval definition, which says what columns it reads."""
    if data == BUILTIN_DATA:
        return _builtin(task)
    path = Path(data)
    if not path.exists():
        raise UsageError(f"The data for {task}, {path}, does not exist. Check the path.")
    if not path.is_dir() and shot_split not in (None, test_split):
        raise UsageError(
            f"{task} takes its shots from the {shot_split} split: give a folder with a file for each, "
            f"such as {shot_split}.jsonl and {test_split}.jsonl."
        )
    splits = {}
    for split in dict.fromkeys([test_split, shot_split or test_split]):
        files = _files_of(split, path) if path.is_dir() else [path]
        splits[split] = as_documents(task, [row for file in files for row in read_rows(file)], config or {})
    return splits


def _builtin(task: str) -> Splits:
    if task == "gsm8k":
        return {"train": word_problems(64, seed=1), "test": word_problems(2000, seed=2)}
    if task == "rouge":
        return {"test": read_records(PACKAGE / "data/articles.jsonl")}
    raise UsageError(f"There is built-in data only for {' and '.join(BUILTIN_LABELS)}, not for {task}.")


def _files_of(split: str, folder: Path) -> list[Path]:
    """One file, or all the shards that the hub has for the split."""
    name = re.compile(rf"{re.escape(split)}(?:-\d+-of-(\d+)(?:-\w+)?)?", re.IGNORECASE)
    readable = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in READERS)
    counts = {path: int(match[1] or 1) for path in readable if (match := name.fullmatch(path.stem))}
    if not counts:
        raise UsageError(f"{folder} has no file for the {split} split. Add {split}.jsonl, .json, .csv or .parquet.")
    if set(counts.values()) != {len(counts)}:
        names = ", ".join(path.name for path in counts)
        raise UsageError(f"{folder} should have one file for the {split} split, or all its shards, but has {names}.")
    return list(counts)
