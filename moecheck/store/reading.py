"""Opening a snapshot. It may be a stranger's, read-only, or being replaced: nothing here writes or takes a lock."""

import json
import stat
from contextlib import suppress
from pathlib import Path

import safetensors.numpy

from moecheck.errors import UsageError
from moecheck.store.encoding import checksum, manifest_checksum, stem
from moecheck.store.replacing import MANIFEST, places_of
from moecheck.store.snapshot import FORMAT_VERSION, Manifest, Measurement, Snapshot

LFS_POINTER = b"version https://git-lfs"
WAY_OUT = "Restore it from version control, or record it again."


def is_snapshot(folder: Path) -> bool:
    return any(path.is_file() for path in places_of(folder, MANIFEST))


def read_snapshot(folder: Path) -> Snapshot:
    while True:
        edition = _edition(folder)
        try:
            manifest = read_manifest(folder)
            return Snapshot(manifest, {name: _read_measurement(folder, name, manifest) for name in manifest.checks})
        except UsageError:
            if _edition(folder) == edition:  # or else a writer came between two files
                raise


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
        return Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{folder / MANIFEST} is damaged (cut or edited), or is not moecheck's. {WAY_OUT}") from error


def _read_measurement(folder: Path, check: str, manifest: Manifest) -> Measurement:
    records, arrays = f"{stem(check)}.jsonl", f"{stem(check)}.safetensors"
    measurement = Measurement(manifest.checks[check])
    try:
        measurement.records = [json.loads(line) for line in _read_checked(folder, records, manifest).splitlines()]
        if arrays in manifest.files:
            measurement.arrays = safetensors.numpy.load(_read_checked(folder, arrays, manifest))
    except (ValueError, KeyError, RecursionError, safetensors.SafetensorError) as error:
        raise UsageError(f"{folder} is damaged: the files of '{check}' are not moecheck's. {WAY_OUT}") from error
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
    if content.startswith(LFS_POINTER):
        raise UsageError(f"{settled} is a Git LFS pointer. Run `git lfs pull`.")
    return content


def _read_plain_file(path: Path) -> bytes:
    """Links are followed, as Bazel and the Hugging Face cache make them, but never to a pipe or a device."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UsageError(f"{path} is not a plain file. {WAY_OUT}")
    return path.read_bytes()


def _edition(folder: Path) -> tuple[int, int] | None:
    """Differs after every write."""
    for path in places_of(folder, MANIFEST):
        with suppress(OSError):
            status = path.stat()
            return status.st_ino, status.st_mtime_ns
    return None


def _damaged(path: Path) -> UsageError:
    return UsageError(f"{path} is damaged: it was cut or edited after it was written. {WAY_OUT}")
