"""The folder that lm-eval writes: a samples file for each task, and a results file that says more of their metrics."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moecheck.config.files import read_text
from moecheck.errors import UsageError

SAMPLES = "samples_*.jsonl"
_SAMPLES_NAME = re.compile(r"samples_(?P<task>.+?)(_(?P<time>\d{4}-\d\d-\d\dT.*))?")


@dataclass(frozen=True)
class Stated:
    """What a results file says of one task."""

    higher_is_better: dict[str, bool] = field(default_factory=dict)
    filters: list[str] = field(default_factory=list)


def task_name(path: Path) -> str:
    match = _SAMPLES_NAME.fullmatch(path.stem)
    return match["task"] if match and match["time"] else "task"


def samples_files(folder: Path) -> dict[str, Path]:
    """By task. Under its --output_path, lm-eval makes a folder for the model."""
    files: dict[str, Path] = {}
    for path in sorted(folder.glob(SAMPLES)) or sorted(folder.glob(f"*/{SAMPLES}")):
        match = _SAMPLES_NAME.fullmatch(path.stem)
        task = match["task"] if match else path.stem
        if task in files:
            raise UsageError(
                f"{folder} holds two runs of {task}: {files[task].relative_to(folder)} and {path.relative_to(folder)}. "
                "Give each run a folder of its own, or name one file."
            )
        files[task] = path
    return files


def stated_beside(samples: Path) -> Stated:
    """From the results of the same run, or else of the latest there that has the task."""
    match = _SAMPLES_NAME.fullmatch(samples.stem)
    task, time = match.group("task", "time") if match else (None, None)
    files = sorted(samples.parent.glob("*.json"), reverse=True)
    same_run = [path for path in files if time and path.stem.endswith(time)]
    for path in same_run or [path for path in files if path.name.startswith("results")]:
        results = _read_results(path)
        stated = _section(results, "higher_is_better")
        name = next(iter(stated)) if task is None and len(stated) == 1 else task  # the samples were renamed
        if name in stated:
            directions = {metric: way for metric, way in _section(stated, name).items() if isinstance(way, bool)}
            return Stated(directions, _filters(_section(_section(results, "configs"), name)))
    return Stated()


def _read_results(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not the JSON that lm-eval wrote. Restore it, or move it away.") from error


def _section(parent: Any, key: str) -> dict[str, Any]:
    section = parent.get(key) if isinstance(parent, dict) else None
    return section if isinstance(section, dict) else {}


def _filters(config: dict[str, Any]) -> list[str]:
    chains = config.get("filter_list")
    if not isinstance(chains, list):
        return []
    return [str(chain.get("name")) for chain in chains if isinstance(chain, dict)]
