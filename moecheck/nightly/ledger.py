"""A night's place in the history: a new one, or the one that was interrupted."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moecheck.errors import UsageError
from moecheck.store.atomic import LOCK, locked, write_atomically, writing
from moecheck.store.history import RESULTS, Result, read_history, read_night, verdict_file, write_night
from moecheck.store.loaded_code import LOADED_CODE, changed_file, encode_checksums

# Later than this, what an interrupted night saw is no longer tonight's news.
RESUMED_WITHIN = timedelta(hours=12)


@dataclass
class Ledger:
    folder: Path
    results: dict[str, Result]

    def is_pending(self, cell: str) -> bool:
        return self.results[cell].status == "pending"

    def note_loaded_code(self, checksums: Mapping[str, str]) -> None:
        """Before the cell's result. What a Ray node loaded from its own disk cannot be checked from here."""
        known = _loaded_code(self.folder)
        merged = {name: checksum for name, checksum in checksums.items() if Path(name).is_file()} | known
        if merged != known:
            write_atomically(self.folder / LOADED_CODE, encode_checksums(merged))

    def add(self, cell: str, fields: Mapping[str, Any], verdict: bytes | None) -> Result:
        result = self.results[cell] = self.results[cell].model_copy(update={**fields, "finished": datetime.now(UTC)})
        path = verdict_file(self.folder.parents[1], result)
        if verdict:
            write_atomically(path, verdict)
        else:
            with writing(path):
                path.unlink(missing_ok=True)  # of an attempt that was killed between these two writes
        write_night(self.folder, self.results.values())
        return result


@contextmanager
def open_night(
    history: Path, job: str, name: str | None, cells: Mapping[str, Mapping[str, Any]], fingerprint: str
) -> Iterator[Ledger]:
    """`cells` has each one's axes. The night stays locked while it runs, so that no one else resumes it."""
    with ExitStack() as stack:
        with locked(history / job):
            folder = history / job / (name or _interrupted(history, job, fingerprint) or _new_name(history / job))
            if _is_running(folder):
                raise UsageError(f"Another process is running {folder}. Wait for it, or give another --job.")
            stack.enter_context(locked(folder))
            if not (folder / RESULTS).exists():
                shared = {"job": job, "night": folder.name, "started": datetime.now(UTC), "fingerprint": fingerprint}
                write_night(folder, [Result.model_validate({"cell": c, **shared, **axes}) for c, axes in cells.items()])
        results = read_night(folder)
        if results[0].fingerprint != fingerprint or {result.cell for result in results} != set(cells):
            raise UsageError(f"{folder} was run with another recipe, kernel, commit or library. Give another --night.")
        if file := changed_file(_loaded_code(folder)):
            raise UsageError(f"{folder} was run with another {file}, which a kernel loaded. Give another --night.")
        yield Ledger(folder, {result.cell: result for result in results})


def _interrupted(history: Path, job: str, fingerprint: str) -> str | None:
    """The latest night of the same work that no one is running, if it is unfinished."""
    alike = [result for result in read_history(history, job) if result.fingerprint == fingerprint]
    nights = reversed(dict.fromkeys(result.night for result in alike))
    name = next((night for night in nights if not _is_running(history / job / night)), None)
    results = [result for result in alike if result.night == name]
    if not name or not any(result.status == "pending" for result in results):
        return None
    last_seen = max(result.finished or result.started for result in results)
    if datetime.now(UTC) - last_seen >= RESUMED_WITHIN or changed_file(_loaded_code(history / job / name)):
        return None
    return name


def _loaded_code(night: Path) -> dict[str, str]:
    path = night / LOADED_CODE
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged. Restore it, or remove that night's folder.") from error


def _new_name(job: Path) -> str:
    today = f"{datetime.now(UTC):%Y-%m-%d}"
    names = (today if number == 1 else f"{today}.{number}" for number in count(1))
    return next(name for name in names if not (job / name / RESULTS).exists())


def _is_running(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    try:
        with FileLock(folder / LOCK, timeout=0):
            return False
    except Timeout:
        return True
