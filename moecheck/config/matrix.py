"""The targets of a night."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from moecheck.config.settings import Settings
from moecheck.config.target import Target
from moecheck.errors import unknown_name

MAX_CELLS = 2000  # before exclusions
CELL_NAME = re.compile(r"\w[\w.+-]{0,39}", re.ASCII)  # safe in a path, a page and a command


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Dtype = Annotated[str, AfterValidator(lambda name: Target(dtype=name).dtype)]
Names = Annotated[list[str | None], BeforeValidator(_listed, json_schema_input_type=list[str | None] | str | None)]
Dtypes = Annotated[list[Dtype], BeforeValidator(_listed, json_schema_input_type=list[str] | str)]
Sizes = Annotated[list[PositiveInt], BeforeValidator(_listed, json_schema_input_type=list[int] | int)]


class Axes(Settings):
    """Values to cross, or to pick cells by. An axis takes one value or a list; null is the target's own."""

    model: Names = []
    engine: Names = []
    backend: Names = []
    quant: Names = []
    dtype: Dtypes = []
    tp: Sizes = []
    ep: Sizes = []
    speculative: Names = []

    def given(self) -> dict[str, list[Any]]:
        return {axis: values for axis in AXES if (values := getattr(self, axis))}

    def picks(self, cell: Mapping[str, Any]) -> bool:
        return all(cell[axis] in values for axis, values in self.given().items())


AXES = tuple(Axes.model_fields)


class Allowance(Settings):
    timeout: PositiveFloat = 7200  # seconds
    gpus: NonNegativeInt | None = None
    cpus: PositiveInt | None = None


class Override(Allowance):
    where: Axes
    target: Target = Field(default_factory=Target)


class NamedCell(Allowance, Target):
    """The keys in which one cell differs from `target`. Its `server` adds to the target's."""


CellOrNull = Annotated[NamedCell, BeforeValidator(lambda cell: {} if cell is None else cell, NamedCell | None)]


class Matrix(Axes, Allowance):
    cells: dict[str, CellOrNull] = {}
    include: list[Axes] = []
    exclude: list[Axes] = []
    overrides: list[Override] = []
    expect_unavailable: list[Axes] = []
    files: list[str] = []

    def crossed(self) -> Iterator[dict[str, Any]]:
        for axes in self._blocks():
            yield from (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))

    def _blocks(self) -> list[dict[str, list[Any]]]:
        included = [self.given() | extra.given() for extra in self.include]
        if self.cells and not self.given():  # the bare target was not asked for
            return included
        return [self.given(), *included]

    def _values_of(self, axis: str) -> set[Any]:
        crossed = {value for axes in self._blocks() for value in axes.get(axis, [None])}
        return crossed | {cell.model_dump(exclude_unset=True).get(axis) for cell in self.cells.values()}

    @field_validator("cells")
    @classmethod
    def _has_plain_names(cls, cells: dict[str, NamedCell]) -> dict[str, NamedCell]:
        for name in cells:
            if not CELL_NAME.fullmatch(name):
                rule = "Use up to 40 ASCII letters, digits and . + - _, and start with a letter or digit"
                raise ValueError(f"{name!r} becomes part of a folder's name. {rule}")
        if len({name.lower() for name in cells}) < len(cells):
            raise ValueError("two names differ only in case, which some disks ignore. Rename one")
        return cells

    @model_validator(mode="after")
    def _is_within_the_limit(self) -> Self:
        count = len(self.cells) + sum(prod(map(len, axes.values())) for axes in self._blocks())
        if count > MAX_CELLS:
            raise ValueError(f"it crosses {count:,} cells, and the limit is {MAX_CELLS:,}. Split it into recipes")
        return self

    @model_validator(mode="after")
    def _picks_what_is_there(self) -> Self:
        for picker in (*self.exclude, *self.expect_unavailable, *(override.where for override in self.overrides)):
            if not picker.given():
                raise ValueError("an entry of exclude, expect_unavailable or overrides names no axis. Name one")
            for axis, values in picker.given().items():
                known = self._values_of(axis)
                # None stands for the target's own value, which is not known here.
                if None not in known and (strangers := [value for value in values if value not in known]):
                    raise ValueError(str(unknown_name(axis, str(strangers[0]), map(str, known))))
        return self

    @model_validator(mode="after")
    def _trusts_no_code(self) -> Self:
        targets = [*self.cells.values(), *(override.target for override in self.overrides)]
        if any(target.trust_remote_code for target in targets):
            raise ValueError("a matrix cannot allow a model's own code. Pass --trust-remote-code")
        return self
