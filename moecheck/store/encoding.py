"""A snapshot as the bytes of its files, with their checksums."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from moecheck.errors import UsageError
from moecheck.store.replacing import MANIFEST
from moecheck.store.snapshot import PRIVATE, Snapshot, digest


def encode(snapshot: Snapshot) -> dict[str, bytes]:
    if clash := sharing_a_file(snapshot.measurements):
        raise UsageError(f"A snapshot cannot hold both {clash[0]} and {clash[1]}: they share a file. Rename one.")
    files = dict(snapshot.attachments)
    for name, measurement in snapshot.measurements.items():
        measurement.header.protocol_hash = digest(measurement.header.protocol.model_dump())
        records = map(_public, measurement.records) if snapshot.manifest.role == "baseline" else measurement.records
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        files[f"{stem(name)}.jsonl"] = lines.encode(errors="backslashreplace")
        if measurement.arrays:
            arrays = {key: np.ascontiguousarray(array) for key, array in measurement.arrays.items()}
            files[f"{stem(name)}.safetensors"] = safetensors.numpy.save(arrays)
        files |= measurement.attachments
    manifest = snapshot.manifest.model_dump() | {
        "checks": {name: measurement.header.model_dump() for name, measurement in snapshot.measurements.items()},
        "files": {name: checksum(name, content) for name, content in files.items()},
    }
    return files | {MANIFEST: encode_manifest(manifest)}


def _public(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != PRIVATE}


def encode_manifest(fields: Mapping[str, Any]) -> bytes:
    plain = json.loads(json.dumps(fields, default=str))  # as a reader will see it
    return (json.dumps(plain | {"checksum": manifest_checksum(plain)}, indent=1) + "\n").encode()


def manifest_checksum(fields: Mapping[str, Any]) -> str:
    """Of the values and not the bytes, and of every key, known or not: layout and later fields do not break it."""
    others = {key: value for key, value in fields.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()


def checksum(name: str, content: bytes) -> str:
    # A Git checkout may turn a text file's line ends into CRLF.
    return hashlib.sha256(content if name.endswith(".safetensors") else content.replace(b"\r\n", b"\n")).hexdigest()


def stem(check: str) -> str:
    return re.sub(r"[^\w-]", "_", check)


def sharing_a_file(checks: Iterable[str]) -> tuple[str, str] | None:
    """Two checks whose records would overwrite each other, as those of `a.b` and `a_b` would."""
    owners: dict[str, str] = {}
    for check in checks:
        if owners.setdefault(stem(check), check) != check:
            return owners[stem(check)], check
    return None
