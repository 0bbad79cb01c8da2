"""A snapshot's folder: what may be written into it, and writing it."""

import json
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from moecheck.config.files import LFS_POINTER
from moecheck.errors import UsageError
from moecheck.store import replacing
from moecheck.store.atomic import locked, write_atomically, writing
from moecheck.store.encoding import encode, encode_manifest
from moecheck.store.reading import is_snapshot, read_attachment, read_folder, read_manifest
from moecheck.store.replacing import MANIFEST, NEXT
from moecheck.store.snapshot import Snapshot

__all__ = [
    "MANIFEST",
    "check_destination",
    "is_snapshot",
    "locked",
    "read_attachment",
    "read_folder",
    "read_manifest",
    "refuse_baseline",
    "remove_attachments",
    "write_baseline",
    "write_snapshot",
]

# What file managers, Git, NFS and a killed writer leave in a folder.
BYSTANDERS = (".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".git?*", ".nfs*", ".moecheck-*")


def check_destination(folder: Path, replace_baseline: bool) -> None:
    """A snapshot goes only where there is nothing, or nothing but an earlier snapshot."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} exists and is not a snapshot. Name a new or empty folder.")
    with locked(folder), writing(folder):
        _settle(folder)
        strangers = sorted(_names(folder) - _own_files(folder, folder / MANIFEST))
        if strangers and (MANIFEST in strangers or not is_snapshot(folder)):
            raise UsageError(f"{folder} exists and is not a snapshot. Name a new or empty folder.")
        if strangers:
            raise UsageError(f"{folder} holds {strangers[0]}, which is no part of the snapshot. Move it away first.")
        if not replace_baseline:
            refuse_baseline(folder)


def refuse_baseline(folder: Path) -> None:
    if is_snapshot(folder) and read_manifest(folder).role == "baseline":
        raise UsageError(
            f"{folder} holds a baseline. Name another folder, or replace it with `moecheck record --force`."
        )


def write_baseline(snapshot: Snapshot, folder: Path, replace: bool) -> None:
    """Checks and writes under one lock: of two who record at once, the second is told that there is a baseline."""
    with locked(folder):
        check_destination(folder, replace_baseline=replace)
        write_snapshot(snapshot, folder)


def write_snapshot(snapshot: Snapshot, folder: Path) -> None:
    """At every moment the folder reads as the whole old snapshot or the whole new one."""
    files = encode(snapshot)
    with locked(folder), writing(folder):
        _settle(folder)
        replacing.commit(folder, files)
        _settle(folder)


def remove_attachments(folder: Path, names: Collection[str]) -> None:
    """From a run's snapshot, even a damaged one. A baseline, and a folder that is no snapshot, stay as they are."""
    if not is_snapshot(folder):
        return
    manifest = None
    with suppress(UsageError):
        manifest = read_manifest(folder)
    if manifest and manifest.role == "baseline":
        return
    with locked(folder), writing(folder):
        _settle(folder)
        # The files first: that takes no space.
        for name in _own_files(folder, folder / MANIFEST) & set(names):
            (folder / name).unlink()
        if manifest and manifest.files.keys() & set(names):
            fields = json.loads((folder / MANIFEST).read_bytes())
            fields["files"] = {name: checksum for name, checksum in fields["files"].items() if name not in names}
            write_atomically(folder / MANIFEST, encode_manifest(fields))


def _settle(folder: Path) -> None:
    outdated: set[str] = set()
    if replacing.is_unsettled(folder):
        outdated = _own_files(folder, folder / MANIFEST) - _own_files(folder, folder / NEXT / MANIFEST) - {MANIFEST}
    replacing.settle(folder, outdated)


def _own_files(folder: Path, manifest: Path) -> set[str]:
    """The folder's files that belong to a manifest, even a damaged one. No others are ever removed."""
    if not manifest.is_file():
        return set()
    present = {name for name in _names(folder) if not (folder / name).is_dir()}
    content = manifest.read_bytes()
    if content and b'"format_version"' not in content and not content.startswith(LFS_POINTER.encode()):
        return set()
    try:
        return present & {MANIFEST, *json.loads(content)["files"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        stems = {Path(name).stem for name in present if name.endswith(".jsonl")}
        return present & {MANIFEST, *(stem + suffix for stem in stems for suffix in (".jsonl", ".safetensors"))}


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not any(fnmatch(path.name, other) for other in BYSTANDERS)}
