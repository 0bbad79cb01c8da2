"""What an audit is asked, and what it answers. Judging a stored answer needs no torch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from moecheck.auditor.coverage import Coverage, Gap

MAX_RANGES_SHOWN = 8
NO_LAYER = -1  # of a stored matrix that lies outside the text model's layers

Source = Literal["kernel", "weights", "checkpoint", "router", "block", "inputs", "attention", "norm", "dense", "head"]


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
    source: Source
    cause: str
    detail: str = ""
    error: float | None = None  # relative, of the worst row
    limit: float | None = None
    factor: float | None = None
    experts: list[int] = field(default_factory=list)
    token_counts: list[int] = field(default_factory=list)  # empty: at every count tried
    occasion: str = ""  # what else it takes, such as "on large inputs"
    ranks: list[int] = field(default_factory=list)  # empty: on all of them, or in their sum
    conditions: list[str] = field(default_factory=list)  # of a trace's: what sets the wrong rows apart
    is_drafter: bool = False


@dataclass
class AuditReport:
    coverage: Coverage = field(default_factory=Coverage)
    deviations: list[Deviation] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on how the engine works, and never on what was left out
    reproduction: dict[str, bytes] = field(default_factory=dict)  # file name -> content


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


def describe_gap(gap: Gap, layer_count: int) -> str:
    place = f"the {gap.part}"
    if gap.token_counts:
        place += f" at {short_ranges(gap.token_counts)} tokens"
    if 0 < len(gap.layers) < layer_count:
        place += f" in {'layers' if len(gap.layers) > 1 else 'layer'} {short_ranges(gap.layers)}"
    is_unchecked = gap.is_whole or not gap.is_known
    return f"{'Not checked' if is_unchecked else 'Checked in part'}: {place}, since {gap.reason}."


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
