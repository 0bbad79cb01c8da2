"""Writes that a kill, a full disk or a second writer cannot leave half done."""

import glob
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from moecheck.errors import NoVerdict

LOCK = ".moecheck-lock"

_held: set[tuple[int, int, Path]] = set()  # process, thread, folder


def write_atomically(path: Path, content: bytes) -> None:
    """Writers of one path should hold its folder's lock: without it the file stays whole, but one of them may fail."""
    path = path.resolve()
    draft = path.with_name(f".moecheck-{uuid.uuid4().hex[:8]}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for abandoned in path.parent.glob(f".moecheck-{'?' * 8}-{glob.escape(path.name)}"):
            abandoned.unlink(missing_ok=True)
        try:
            write_synced(draft, content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(path.parent)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other writers out of the folder, which it creates. Re-entrant; a killed holder blocks no one."""
    key = (os.getpid(), threading.get_ident(), folder.resolve())
    if key in _held:
        yield
        return
    path = folder.resolve() / LOCK
    lock = FileLock(path)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    _held.add(key)
    try:
        yield
    finally:
        _held.discard(key)
        # Removed while still held: filelock starts over when the file that it has locked is gone.
        with suppress(OSError):
            path.unlink()
        lock.release()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoVerdict(f"Cannot write {path}: {error.strerror}. Free some space, or name another place.") from error


def write_synced(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
