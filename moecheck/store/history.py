"""The history of nights: HISTORY/JOB/NIGHT/results.jsonl, a line for each cell, and beside it each cell's verdict."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, FiniteFloat

from moecheck.config.files import read_records, read_text
from moecheck.errors import UsageError
from moecheck.store.atomic import write_atomically
from moecheck.store.places import safe_name

FORMAT_VERSION = 1
RESULTS = "results.jsonl"
WAY_OUT = "Restore it, or remove that night's folder."


class Figure(BaseModel):
    """A number that is followed from night to night.

    A distance has a limit, `high`, alone. For a score, `low` and `high` are the range of its noise, and no limits.
    """

    value: FiniteFloat
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None
    # Nights of releases 1 and 2 lack the rest.
    lowest_passing: FiniteFloat | None = None
    highest_passing: FiniteFloat | None = None  # of a score for which lower is better
    statistic: str = ""  # which one it is tonight, if the figure is the worst of several

    @property
    def is_distance(self) -> bool:
        return self.low is None and self.high is not None

    @property
    def limits(self) -> tuple[float | None, float | None]:
        """The least and the most that pass."""
        return (None, self.high) if self.is_distance else (self.lowest_passing, self.highest_passing)

    @property
    def is_beyond_limits(self) -> bool:
        """A score that was stored without its limit goes by its noise."""
        low, high = (self.low, self.high) if self.limits == (None, None) else self.limits
        return (low is not None and self.value < low) or (high is not None and self.value > high)


class Problem(BaseModel):
    """One thing that was wrong with a cell on one night."""

    check: str = ""  # empty: outside any check
    kind: str
    signature: str = ""  # with the kind, it is the same on each night that has this problem
    reason: str


class Result(BaseModel):
    """One cell on one night."""

    format_version: int = FORMAT_VERSION
    job: str = ""
    night: str = ""
    started: AwareDatetime  # the night
    fingerprint: str = ""  # of what the night runs
    cell: str
    model: str = ""
    engine: str = ""
    backend: str | None = None
    quant: str = "none"
    dtype: str | None = None
    tp: int = 1
    ep: int = 1
    speculative: str | None = None
    status: Literal["pending", "pass", "fail", "error", "skipped"] = "pending"
    exit_code: int | None = None
    kind: str = ""  # of failure
    reason: str = ""
    skipped: list[str] = []  # checks
    unverified: list[str] = []
    drift: list[str] = []  # what fails against the first baseline, and not against today's
    finished: AwareDatetime | None = None
    seconds: float = 0
    commit: str | None = None
    versions: dict[str, str] = {}  # of libraries, the engine, the model, the device, the baseline and a server's own
    figures: dict[str, Figure] = {}
    # Nights of release 1 lack the rest.
    uncommitted: bool = False  # the code differed from `commit`
    command: str = ""  # that runs the cell alone
    judged: dict[str, int] | None = None  # the checks that finished and could have failed, with a task's items
    problems: list[Problem] = []  # the gravest first
    # Nights of release 2 lack this too.
    name: str = ""  # under matrix.cells

    @property
    def is_broken(self) -> bool:
        return self.status in ("fail", "error")


def read_history(history: Path, job: str | None = None) -> list[Result]:
    """Oldest first."""
    files = (history / job).glob(f"*/{RESULTS}") if job else history.glob(f"*/*/{RESULTS}")
    results = (result for path in sorted(files) for result in read_night(path.parent))
    return sorted(results, key=lambda result: result.started)


def read_night(folder: Path) -> list[Result]:
    path = folder / RESULTS
    if not path.is_file():
        raise UsageError(f"{path} is not a plain file. {WAY_OUT}")
    # The folders say where a night lies: what a file says is never made into a path.
    place = {"job": folder.parent.name, "night": folder.name}
    try:
        records = read_records(path)
        if (version := max(record["format_version"] for record in records)) > FORMAT_VERSION:
            raise UsageError(f"{path} has format version {version}; this moecheck reads {FORMAT_VERSION}. Upgrade it.")
        return [Result.model_validate(record | place) for record in records]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not moecheck's. {WAY_OUT}") from error


def write_night(folder: Path, results: Iterable[Result]) -> None:
    lines = (json.dumps(result.model_dump(mode="json")) + "\n" for result in results)
    write_atomically(folder / RESULTS, "".join(lines).encode())


def cell_stem(cell: str) -> str:
    return safe_name(cell.replace(" ", "_"))


def verdict_file(history: Path, result: Result) -> Path:
    return history / result.job / result.night / f"{cell_stem(result.cell)}.json"


def read_verdict(history: Path, result: Result) -> str | None:
    """None for a cell that came to no verdict, or whose file was cleared away."""
    path = verdict_file(history, result)
    return read_text(path) if result.status != "pending" and path.is_file() else None
