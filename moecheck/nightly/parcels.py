"""A cell's inputs, carried to a machine that shares no disk with this one.

They are unpacked under a new root, each at its old absolute path, so that relative paths hold as they are.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from moecheck.nightly.cells import Cell
from moecheck.nightly.inputs import files_in, inputs_of, with_paths
from moecheck.store import places

MAX_PARCEL = 2**29  # bytes


@dataclass(frozen=True)
class Parcel:
    path: Path  # absolute
    files: dict[Path, bytes] | None  # None: too large, so the other machine must have it at the same path


def ready_to_send(cell: Cell) -> tuple[Cell, list[Path]]:
    target = cell.recipe.target
    if target.is_local:  # it is named after the folder that a link leads to
        target = target.model_copy(update={"model": str(Path(target.model).resolve())})
        cell = replace(cell, recipe=cell.recipe.model_copy(update={"target": target}))
    baselines = places.BASELINES.glob(f"*/{places.safe_name(cell.recipe.name)}")
    return cell, [Path(os.path.normpath(path.absolute())) for path in (*inputs_of(cell), *baselines)]


def pack(path: Path) -> Parcel:
    files = files_in(path)
    if sum(file.stat().st_size for file in files) > MAX_PARCEL:
        return Parcel(path, None)
    return Parcel(path, {file: file.read_bytes() for file in files})


def unpack(cell: Cell, parcels: list[Parcel], root: Path) -> Cell:
    for parcel in parcels:
        for file, content in (parcel.files or {}).items():
            under(root, file).parent.mkdir(parents=True, exist_ok=True)
            under(root, file).write_bytes(content)
    # Last, so that nothing is ever written through a link.
    for path in sorted({parcel.path for parcel in parcels if parcel.files is None}, reverse=True):
        if not under(root, path).exists():
            under(root, path).parent.mkdir(parents=True, exist_ok=True)
            under(root, path).symlink_to(path)

    def moved(value: str) -> str:
        path = Path(os.path.normpath(value))
        return str(under(root, path)) if path.is_absolute() and under(root, path).exists() else value

    return replace(cell, recipe=with_paths(cell.recipe, moved))


def under(root: Path, path: Path) -> Path:
    return root / path.relative_to(path.anchor)
