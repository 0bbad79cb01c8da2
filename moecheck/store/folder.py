"""Reading and writing a snapshot's folder."""

import hashlib
import json
import re
import shutil
import uuid
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from moecheck.errors import NoVerdict, UsageError
from moecheck.store.snapshot import FORMAT_VERSION, Manifest, Measurement, Snapshot, digest

MANIFEST = "manifest.json"
WAY_OUT = "Restore it from version control, or record it again."


def is_snapshot(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_snapshot(folder: Path) -> Snapshot:
    manifest = read_manifest(folder)
    snapshot = Snapshot(manifest)
    for name, header in manifest.checks.items():
        lines = _read_checked(folder, f"{_stem(name)}.jsonl", manifest).splitlines()
        measurement = Measurement(header, [json.loads(line) for line in lines])
        if f"{_stem(name)}.safetensors" in manifest.files:
            measurement.arrays = safetensors.numpy.load(_read_checked(folder, f"{_stem(name)}.safetensors", manifest))
        snapshot.measurements[name] = measurement
    return snapshot


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UsageError(f"{folder} is not a snapshot: it has no {MANIFEST}. Name the snapshot's own folder.")
    try:
        fields = json.loads(path.read_bytes())
        version = fields["format_version"]
        if version != FORMAT_VERSION:
            raise UsageError(
                f"{folder} has format version {version}; this moecheck reads {FORMAT_VERSION}. Upgrade it."
            )
        return Manifest.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
        raise UsageError(f"{path} is damaged, or is not moecheck's. {WAY_OUT}") from error


def check_destination(folder: Path, replace_baseline: bool) -> None:
    """Writing replaces the whole folder, so it must hold nothing but an earlier snapshot."""
    if not folder.exists():
        return
    if not folder.is_dir() or (any(folder.iterdir()) and not is_snapshot(folder)):
        raise UsageError(f"{folder} exists and is not a snapshot. Name a new or empty folder.")
    if not is_snapshot(folder):
        return
    try:
        manifest = read_manifest(folder)
    except UsageError:
        if replace_baseline and all(path.suffix in (".json", ".jsonl", ".safetensors") for path in folder.iterdir()):
            return
        raise
    if strangers := sorted({path.name for path in folder.iterdir()} - {MANIFEST, *manifest.files}):
        raise UsageError(f"{folder} holds {strangers[0]}, which is no part of the snapshot. Move it away first.")
    if manifest.role == "baseline" and not replace_baseline:
        raise UsageError(f"{folder} holds a baseline. Name another folder, or replace it with `record --force`.")


def write_snapshot(snapshot: Snapshot, folder: Path) -> None:
    """Written beside the folder and then moved in, so that no one reads half a snapshot."""
    folder = folder.resolve()
    staging, retired = (folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.{end}") for end in ("new", "old"))
    try:
        staging.mkdir(parents=True)
        for name, content in _files(snapshot).items():
            (staging / name).write_bytes(content)
        if folder.exists():
            folder.rename(retired)
        staging.rename(folder)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise NoVerdict(f"Cannot write {folder}: {error.strerror}. Free some space, or name another folder.") from error
    shutil.rmtree(retired, ignore_errors=True)


def _files(snapshot: Snapshot) -> dict[str, bytes]:
    files = dict(snapshot.attachments)
    for name, measurement in snapshot.measurements.items():
        measurement.header.protocol_hash = digest(measurement.header.protocol.model_dump())
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in measurement.records)
        files[f"{_stem(name)}.jsonl"] = lines.encode(errors="backslashreplace")
        if measurement.arrays:
            arrays = {key: np.ascontiguousarray(array) for key, array in measurement.arrays.items()}
            files[f"{_stem(name)}.safetensors"] = safetensors.numpy.save(arrays)
        files |= measurement.attachments
    manifest = snapshot.manifest.model_dump() | {
        "checks": {name: measurement.header.model_dump() for name, measurement in snapshot.measurements.items()},
        "files": {name: _checksum(name, content) for name, content in files.items()},
    }
    return files | {MANIFEST: (json.dumps(manifest, indent=1, default=str) + "\n").encode()}


def _read_checked(folder: Path, name: str, manifest: Manifest) -> bytes:
    try:
        content = (folder / name).read_bytes()
    except OSError as error:
        raise UsageError(f"{folder / name} cannot be read ({error.strerror}). {WAY_OUT}") from error
    if content.startswith(b"version https://git-lfs"):
        raise UsageError(f"{folder / name} is a Git LFS pointer. Run `git lfs pull`.")
    if _checksum(name, content) != manifest.files.get(name):
        raise UsageError(f"{folder / name} is damaged: it was cut or edited after it was written. {WAY_OUT}")
    return content


def _checksum(name: str, content: bytes) -> str:
    # A Git checkout may turn a text file's line ends into CRLF.
    return hashlib.sha256(content.replace(b"\r\n", b"\n") if name.endswith(".jsonl") else content).hexdigest()


def _stem(check: str) -> str:
    return re.sub(r"[^\w-]", "_", check)
