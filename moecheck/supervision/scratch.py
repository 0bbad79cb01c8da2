"""Temporary folders that a later run removes, if the process that made them was killed before it could."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = "moecheck-"
LOCK = ".moecheck-in-use"
# It names the host, since a lock on a shared disk may not be seen from another.
OWNER = ".moecheck-scratch-of"


@contextmanager
def scratch_folder(label: str) -> Iterator[Path]:
    """Private to this user. The system frees its lock when the process ends, however it does."""
    folder = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{label}-"))
    with ExitStack() as lock:
        try:
            with suppress(OSError):  # on a disk without locks it has no owner, so no other run touches it
                lock.enter_context(FileLock(folder / LOCK))
                (folder / OWNER).write_text(socket.gethostname(), encoding="utf-8")
            yield folder
        finally:
            _remove(folder)


def remove_abandoned_folders() -> None:
    for folder in _candidates():
        with suppress(OSError, ValueError):  # a lock that is held raises TimeoutError
            if _is_our_scratch(folder):
                with FileLock(folder / LOCK, blocking=False):
                    _remove(folder)


def _candidates() -> list[Path]:
    try:
        return list(Path(tempfile.gettempdir()).glob(f"{PREFIX}*"))
    except OSError:
        return []


def _is_our_scratch(folder: Path) -> bool:
    if os.name != "posix" or folder.is_symlink() or folder.stat().st_uid != os.getuid():
        return False
    return (folder / OWNER).read_text(encoding="utf-8") == socket.gethostname()


def _remove(folder: Path) -> None:
    """Its marks go last, so that a removal that is cut short is taken up again."""
    with suppress(OSError):
        for entry in folder.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name not in (LOCK, OWNER):
                entry.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
