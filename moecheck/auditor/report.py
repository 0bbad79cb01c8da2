"""What an audit is asked, and what it answers. Judging a stored answer needs no torch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

MAX_RANGES_SHOWN = 8
NO_LAYER = -1  # of a stored matrix that lies outside the text model's layers


@dataclass(frozen=True)
class AuditOptions:
    seed: int = 0
    tolerance: float | None = None  # replaces the floor
    tokens: tuple[int, ...] = ()  # sizes to try in every layer, beside the usual ones
    max_tokens: int | None = None


@dataclass
class Deviation:
    """One way in which one layer differs from its oracle or its checkpoint."""

    layer: int
    source: Literal["kernel", "weights", "checkpoint", "router", "block", "inputs"]
    cause: str
    detail: str = ""
    error: float | None = None  # relative, of the worst row
    limit: float | None = None
    factor: float | None = None
    experts: list[int] = field(default_factory=list)
    token_counts: list[int] = field(default_factory=list)  # empty: at every count tried
    occasion: str = ""  # what else it takes, such as "on large inputs"


@dataclass
class Coverage:
    """What a pass claims."""

    layers: int = 0
    experts: int = 0
    calls: int = 0
    rows: int = 0
    real_rows: int = 0
    worst_error: float = 0.0  # of the rows that passed
    limit: float = 0.0  # the floor for a row's error
    row_limit: float = 0.0  # a typical row's limit, given the kernel's rounding
    largest_call: int = 0  # in tokens
    smallest_gain: float = 0.0  # of any one expert, that would have shown
    parts: list[str] = field(default_factory=list)  # of the block
    rounding: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)


@dataclass
class AuditReport:
    coverage: Coverage = field(default_factory=Coverage)
    deviations: list[Deviation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reproduction: dict[str, bytes] = field(default_factory=dict)  # file name -> content

    def note(self, sentence: str) -> None:
        add_once(self.notes, sentence)


@dataclass(frozen=True)
class Change:
    """A fault or a harmless change that `selftest` can make."""

    name: str  # for a fault, as --inject takes it
    kind: str
    harmless: bool
    unsupported_reason: str | None = None  # why it cannot apply to this target
    # Where a fault lies. None or empty: anywhere.
    layer: int | None = None
    experts: tuple[int, ...] = ()
    token_counts: tuple[int, ...] = ()
    audit_only: bool = False  # it is made in the audit's calls, and the model itself stays as it is


def add_once(listed: list[str], *entries: str) -> None:
    listed += [entry for entry in dict.fromkeys(entries) if entry not in listed]


def ranges(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] -> '0-2, 5'"""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def short_ranges(numbers: Iterable[int]) -> str:
    """As `ranges`, with the middle of a long list left out."""
    parts = ranges(numbers).split(", ")
    if len(parts) > MAX_RANGES_SHOWN:
        parts = [*parts[: MAX_RANGES_SHOWN - 2], "...", parts[-1]]
    return ", ".join(parts)
