"""From a recipe's matrix to the cells of a night."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moecheck.config.cells import CellSettings, axes_of, cells_of, full_name
from moecheck.config.loading import with_target
from moecheck.config.matrix import Allowance, Matrix
from moecheck.config.recipe import Recipe
from moecheck.config.server_flags import SERVER_FLAGS, starts_a_server, with_server_flags
from moecheck.errors import UsageError
from moecheck.reports.command import portable_arguments


@dataclass(frozen=True)
class Cell:
    recipe: Recipe  # with no matrix: one cell's secrets do not travel with another
    command: list[str]  # that runs it alone
    allowance: Allowance
    files: list[str]
    expected_unavailable: bool
    given_name: str = ""  # under matrix.cells

    @property
    def axes(self) -> dict[str, Any]:
        return axes_of(self.recipe.target)

    @property
    def name(self) -> str:
        return full_name(self.given_name, self.recipe.target)


def plan_cells(recipe: Recipe, flags: Mapping[str, Any], command: Sequence[str]) -> list[Cell]:
    """`recipe.target` is as the file has it. `flags` are the target flags given, and override every cell."""
    server_flags = {name: value for name, value in flags.items() if name in SERVER_FLAGS}
    target_flags = {name: value for name, value in flags.items() if name not in SERVER_FLAGS}
    cells: dict[str, Cell] = {}
    for settings in cells_of(recipe, target_flags):
        cell = _cell(recipe, settings, target_flags, server_flags, command)
        if cells.setdefault(cell.name, cell).recipe != cell.recipe:
            raise UsageError(f"Two cells would both be called '{cell.name}'. Rename a model's folder or a kernel.")
    if not cells:
        raise UsageError("matrix.exclude leaves no cell to run. Exclude less.")
    if server_flags and not any(starts_a_server(cell.recipe.target) for cell in cells.values()):
        flag = SERVER_FLAGS[min(server_flags)]
        raise UsageError(f"{flag} is for a server that moecheck starts, and no cell starts one. Drop it.")
    share = {"false_alarm_budget": recipe.false_alarm_budget / len(cells)}
    return [replace(cell, recipe=cell.recipe.model_copy(update=share)) for cell in cells.values()]


def _cell(
    recipe: Recipe,
    settings: CellSettings,
    target_flags: Mapping[str, Any],
    server_flags: Mapping[str, Any],
    command: Sequence[str],
) -> Cell:
    own = with_target(recipe, settings.fields).model_copy(update={"matrix": None})
    flags = settings.fields
    if "server" in flags:  # no flag can say all of that, and any of it may be secret
        flags = {"cell": settings.given_name or full_name("", own.target), **target_flags}
    if starts_a_server(own.target):
        own = with_server_flags(own, server_flags)
        flags = {**flags, **server_flags}
    return Cell(
        recipe=own,
        command=portable_arguments([*command, *as_flags(flags), "--keep-going"], own.target.server.api_key_env),
        allowance=settings.allowance,
        files=(recipe.matrix or Matrix()).files,
        expected_unavailable=settings.expected_unavailable,
        given_name=settings.given_name,
    )


def as_flags(fields: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in fields.items():
        flag = SERVER_FLAGS.get(name, f"--{name.replace('_', '-')}")
        if value is True:
            words.append(flag)
        elif value:
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [flag, str(each)]
    return words
