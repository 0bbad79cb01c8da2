"""The target of each cell of a matrix, for a night and for --cell."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from moecheck.config.loading import with_target
from moecheck.config.matrix import AXES, Allowance, Matrix, NamedCell
from moecheck.config.recipe import Recipe
from moecheck.config.server_flags import extended
from moecheck.config.target import Target
from moecheck.errors import UsageError, unknown_name

ALLOWANCE_KEYS = set(Allowance.model_fields)


@dataclass(frozen=True)
class CellSettings:
    given_name: str  # under matrix.cells; empty for a cell of the axes
    fields: dict[str, Any]  # that replace the target's
    allowance: Allowance
    expected_unavailable: bool


def cells_of(recipe: Recipe, flags: Mapping[str, Any]) -> Iterator[CellSettings]:
    """`recipe.target` is as the file has it. `flags` are the target flags given, and override every cell."""
    matrix = recipe.matrix or Matrix()
    for crossed in matrix.crossed():
        values = with_target(recipe, {**crossed, **flags}).target.model_dump()
        if not any(picker.picks(values) for picker in matrix.exclude):
            fields, allowance = _overrides(matrix, values)
            yield CellSettings("", {**crossed, **fields, **flags}, Allowance(**allowance), _is_excused(matrix, values))
    for name, cell in matrix.cells.items():
        yield _named(recipe, matrix, name, cell, flags)


def axes_of(target: Target) -> dict[str, Any]:
    portable = target.portable()
    return {axis: portable[axis] for axis in AXES}


def full_name(given_name: str, target: Target) -> str:
    """It stays the same whatever else the matrix holds, since history knows a cell by it."""
    axes = axes_of(target)
    sizes = (f"{axis}{axes[axis]}" for axis in ("tp", "ep") if axes[axis] > 1)
    words = (axes["model"], axes["engine"], axes["backend"] or "default", axes["quant"], axes["dtype"], *sizes)
    return " ".join(filter(None, [given_name, *words, axes["speculative"]]))


def with_cell(recipe: Recipe, name: str, flags: Mapping[str, Any]) -> Recipe:
    """The cell is named as on a night with these flags, or else as on one with none."""
    if not recipe.matrix:
        raise UsageError("--cell picks a cell of a recipe's `matrix`, and this recipe has none. Name one that has.")
    known = set()
    for night_flags in (flags, {}):
        for cell in cells_of(recipe, night_flags):
            its_name = full_name(cell.given_name, with_target(recipe, cell.fields).target)
            if name in (its_name, cell.given_name):
                return with_target(recipe, {**cell.fields, **flags})
            known.add(cell.given_name or its_name)
    raise unknown_name("cell", name, known)


def _named(recipe: Recipe, matrix: Matrix, name: str, cell: NamedCell, flags: Mapping[str, Any]) -> CellSettings:
    own = cell.model_dump(exclude_unset=True, exclude={"server", *ALLOWANCE_KEYS})
    values = with_target(recipe, {**own, **flags}).target.model_dump()
    fields, allowance = _overrides(matrix, values)
    server = extended(with_target(recipe, fields).target.server, cell.server)
    fields |= {**own, "server": server.model_dump(), **flags}
    allowance |= cell.model_dump(include=ALLOWANCE_KEYS, exclude_unset=True)
    return CellSettings(name, fields, Allowance(**allowance), _is_excused(matrix, values))


def _overrides(matrix: Matrix, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The target's fields and the allowance of a cell with these axes."""
    fields: dict[str, Any] = {}
    allowance = matrix.model_dump(include=ALLOWANCE_KEYS)
    for override in matrix.overrides:
        if override.where.picks(values):
            fields |= override.target.model_dump(exclude_unset=True)
            allowance |= override.model_dump(include=ALLOWANCE_KEYS, exclude_unset=True)
    return fields, allowance


def _is_excused(matrix: Matrix, values: Mapping[str, Any]) -> bool:
    return any(picker.picks(values) for picker in matrix.expect_unavailable)
