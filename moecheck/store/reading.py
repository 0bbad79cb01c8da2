"""Opening a snapshot. It may be a stranger's, read-only, or being replaced: nothing here writes or takes a lock."""

import json
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import safetensors.numpy
from pydantic import ValidationError

from moecheck.config.files import LFS_POINTER
from moecheck.errors import UsageError
from moecheck.store.encoding import checksum, manifest_checksum, stem
from moecheck.store.replacing import MANIFEST, places_of
from moecheck.store.snapshot import FORMAT_VERSION, Manifest, Measurement, Snapshot
from moecheck.store.validation import require, validate_manifest

T = TypeVar("T")
Validate = Callable[[Measurement], None]  # raises one of MISFITS

LARGEST_FILE = 2 * 1024**3
MISFITS = (ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError)
WAY_OUT = "Restore it from version control, or record it again."


def is_snapshot(folder: Path) -> bool:
    return any(path.is_file() for path in places_of(folder, MANIFEST))


def read_folder(folder: Path, validate: Validate) -> Snapshot:
    """Only a check knows its own records, so `checks.registry.read_snapshot` is the way in."""

    def read(manifest: Manifest) -> Snapshot:
        return Snapshot(
            manifest, {name: _read_measurement(folder, name, manifest, validate) for name in manifest.checks}
        )

    return _of_one_edition(folder, read)


def read_attachment(folder: Path, name: str) -> bytes:
    def read(manifest: Manifest) -> bytes:
        if name not in manifest.files:
            raise UsageError(f"{folder} has no {name}. Name a folder that `moecheck run` wrote.")
        return _read_checked(folder, name, manifest)

    return _of_one_edition(folder, read)


def read_manifest(folder: Path) -> Manifest:
    if not is_snapshot(folder):
        raise UsageError(f"{folder} is not a snapshot: it has no {MANIFEST}. Name the snapshot's own folder.")
    content = _read(folder, MANIFEST)
    try:
        fields = json.loads(content)
        version = fields["format_version"]
        if type(version) is int and version > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has format version {version}; this moecheck reads {FORMAT_VERSION}. Upgrade it."
            )
        if version != FORMAT_VERSION or fields.get("checksum") != manifest_checksum(fields):
            raise _damaged(folder / MANIFEST)
        manifest = Manifest.model_validate(fields)
        validate_manifest(manifest)
    except MISFITS as error:
        raise UsageError(f"{folder / MANIFEST} is damaged, or is not moecheck's: {_cause(error)}. {WAY_OUT}") from error
    return manifest


def _of_one_edition(folder: Path, read: Callable[[Manifest], T]) -> T:
    while True:
        edition = _edition(folder)
        try:
            return read(read_manifest(folder))
        except UsageError:
            if _edition(folder) == edition:  # or else a writer came between two files
                raise


def _read_measurement(folder: Path, check: str, manifest: Manifest, validate: Validate) -> Measurement:
    records, arrays = f"{stem(check)}.jsonl", f"{stem(check)}.safetensors"
    measurement = Measurement(manifest.checks[check])
    try:
        measurement.records = [json.loads(line) for line in _read_checked(folder, records, manifest).splitlines()]
        if arrays in manifest.files:
            measurement.arrays = safetensors.numpy.load(_read_checked(folder, arrays, manifest))
        require(all(isinstance(record, dict) for record in measurement.records), "a record is not an object")
        validate(measurement)
    except MISFITS as error:
        raise UsageError(f"'{check}' in {folder} is damaged: {_cause(error)}. {WAY_OUT}") from error
    return measurement


def _read_checked(folder: Path, name: str, manifest: Manifest) -> bytes:
    content = _read(folder, name)
    if checksum(name, content) != manifest.files.get(name):
        raise _damaged(folder / name)
    return content


def _read(folder: Path, name: str) -> bytes:
    moving, settled = places_of(folder, name)
    try:
        try:
            content = _read_plain_file(moving)
        except (FileNotFoundError, NotADirectoryError):
            content = _read_plain_file(settled)
    except OSError as error:
        raise UsageError(f"{settled} cannot be read ({error.strerror}). {WAY_OUT}") from error
    if content.startswith(LFS_POINTER.encode()):
        raise UsageError(f"{settled} is a Git LFS pointer. Run `git lfs pull`.")
    return content


def _read_plain_file(path: Path) -> bytes:
    """Links are followed, as Bazel and the Hugging Face cache make them, but never to a pipe or a device."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_FILE:
        raise UsageError(f"{path} is not a plain file within the limit of {LARGEST_FILE >> 30} GiB. {WAY_OUT}")
    with path.open("rb") as file:
        return file.read(os.fstat(file.fileno()).st_size)  # /proc has plain files that never end


def _edition(folder: Path) -> tuple[int, int] | None:
    """Differs after every write."""
    for path in places_of(folder, MANIFEST):
        with suppress(OSError):
            status = path.stat()
            return status.st_ino, status.st_mtime_ns
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return f"'{'.'.join(map(str, error.errors()[0]['loc']))}' is missing or wrong"
    if isinstance(error, json.JSONDecodeError):
        return "it was cut or edited, and is no longer JSON"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def _damaged(path: Path) -> UsageError:
    return UsageError(f"{path} is damaged: it was cut or edited after it was written. {WAY_OUT}")
