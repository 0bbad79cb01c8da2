"""From a recipe's matrix to the cells of a night."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moecheck.config.loading import with_target
from moecheck.config.matrix import AXES, Allowance, Matrix
from moecheck.config.recipe import Recipe
from moecheck.errors import UsageError
from moecheck.reports.command import portable_arguments


@dataclass(frozen=True)
class Cell:
    recipe: Recipe  # with no matrix: one cell's secrets do not travel with another
    command: list[str]  # that runs it alone
    allowance: Allowance
    files: list[str]
    expected_unavailable: bool

    @property
    def axes(self) -> dict[str, Any]:
        portable = self.recipe.target.portable()
        return {axis: portable[axis] for axis in AXES}

    @property
    def name(self) -> str:
        """It stays the same whatever else the matrix holds, since history knows a cell by it."""
        axes = self.axes
        sizes = (f"{axis}{axes[axis]}" for axis in ("tp", "ep") if axes[axis] > 1)
        words = (axes["model"], axes["engine"], axes["backend"] or "default", axes["quant"], axes["dtype"], *sizes)
        return " ".join(filter(None, [*words, axes["speculative"]]))


def plan_cells(recipe: Recipe, flags: Mapping[str, Any], command: Sequence[str]) -> list[Cell]:
    """`recipe.target` is as the file has it. `flags` are the target flags given, and override every cell."""
    matrix = recipe.matrix or Matrix()
    cells: dict[str, Cell] = {}
    for crossed in matrix.crossed():
        values = with_target(recipe, {**crossed, **flags}).target.model_dump()
        if any(picker.picks(values) for picker in matrix.exclude):
            continue
        cell = _cell(recipe, matrix, crossed, flags, values, command)
        if cells.setdefault(cell.name, cell).recipe != cell.recipe:
            raise UsageError(f"Two cells would both be called '{cell.name}'. Rename a model's folder or a kernel.")
    if not cells:
        raise UsageError("matrix.exclude leaves no cell to run. Exclude less.")
    share = {"false_alarm_budget": recipe.false_alarm_budget / len(cells)}
    return [replace(cell, recipe=cell.recipe.model_copy(update=share)) for cell in cells.values()]


def _cell(
    recipe: Recipe,
    matrix: Matrix,
    crossed: Mapping[str, Any],
    flags: Mapping[str, Any],
    values: Mapping[str, Any],
    command: Sequence[str],
) -> Cell:
    fields, allowance = dict(crossed), matrix.model_dump(include=set(Allowance.model_fields))
    for override in matrix.overrides:
        if override.where.picks(values):
            fields |= override.target.model_dump(exclude_unset=True)
            allowance |= override.model_dump(include=set(Allowance.model_fields), exclude_unset=True)
    fields |= flags
    return Cell(
        recipe=with_target(recipe, fields).model_copy(update={"matrix": None}),
        command=portable_arguments([*command, *as_flags(fields), "--keep-going"]),
        allowance=Allowance(**allowance),
        files=matrix.files,
        expected_unavailable=any(picker.picks(values) for picker in matrix.expect_unavailable),
    )


def as_flags(fields: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in fields.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value and name != "server":
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [flag, str(each)]
    return words
