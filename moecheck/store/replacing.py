"""Replacing several files of a folder as one step, with nothing but plain renames.

The new files are written to DRAFT, which no reader looks at. Renaming DRAFT to NEXT is the step: from then on a file in
NEXT stands for the folder's file of that name. They then move up one by one, the manifest last.
"""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from moecheck.store.atomic import sync_folder, write_synced

MANIFEST = "manifest.json"
DRAFT = ".moecheck-draft"
NEXT = ".moecheck-next"


def places_of(folder: Path, name: str) -> list[Path]:
    """In the order in which a file moves, so that a reader who tries them in turn cannot miss it."""
    return [folder / NEXT / name, folder / name]


def commit(folder: Path, files: Mapping[str, bytes]) -> None:
    _discard(folder / DRAFT)
    try:
        (folder / DRAFT).mkdir()
        for name, content in files.items():
            write_synced(folder / DRAFT / name, content)
        sync_folder(folder / DRAFT)
        (folder / DRAFT).rename(folder / NEXT)
    finally:
        _discard(folder / DRAFT)
    sync_folder(folder)


def is_unsettled(folder: Path) -> bool:
    return not (folder / NEXT).is_symlink() and (folder / NEXT / MANIFEST).is_file()


def settle(folder: Path, outdated: Iterable[str]) -> None:
    """Moves a commit's files into place. It takes no space, and can be run again after a kill."""
    if is_unsettled(folder):
        for name in outdated:
            (folder / name).unlink(missing_ok=True)
        for path in sorted((folder / NEXT).iterdir()):
            if path.name != MANIFEST:
                path.replace(folder / path.name)
        sync_folder(folder)
        (folder / NEXT / MANIFEST).replace(folder / MANIFEST)
        sync_folder(folder)
    _discard(folder / NEXT)


def _discard(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)
