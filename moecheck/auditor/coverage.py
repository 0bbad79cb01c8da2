"""What an audit has checked and what it has not, as data, and the status that follows. It needs no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

# The last four are the trace's.
Part = Literal["weights", "experts", "router", "block", "attention", "head", "steps", "drafter"]


@dataclass
class Gap:
    """Something that was not checked."""

    part: Part
    reason: str
    is_known: bool  # beforehand, from the model, the engine or the plan. Any other gap leaves the audit with no verdict
    is_whole: bool = False  # nothing of the part was checked
    layers: list[int] = field(default_factory=list)
    token_counts: list[int] = field(default_factory=list)  # empty: it is not a matter of size


@dataclass
class Claim:
    """What a pass says of one part, in every layer where that part has no gap."""

    token_counts: list[int]  # that each of those layers was called with
    largest_call: int  # of any of them
    row_limit: float = 0.0  # at which a typical row fails
    smallest_gain: float = 0.0  # of one expert, or of one term of the block, that would have shown

    def weakened_by(self, other: "Claim") -> "Claim":
        return Claim(
            token_counts=sorted(set(self.token_counts) & set(other.token_counts)),
            largest_call=max(self.largest_call, other.largest_call),
            row_limit=max(self.row_limit, other.row_limit),
            smallest_gain=max(self.smallest_gain, other.smallest_gain),
        )


@dataclass
class Coverage:
    layers: int = 0
    experts: int = 0
    calls: int = 0
    rows: int = 0
    real_rows: int = 0
    worst_error: float = 0.0  # of the rows that passed
    limit: float = 0.0  # the floor for a row's error
    largest_call: int = 0  # in tokens
    row_limit: float = 0.0  # this and the next are of the experts' claim
    smallest_gain: float = 0.0
    parts: list[str] = field(default_factory=list)  # of the block
    rounding: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    claims: dict[str, Claim] = field(default_factory=dict)  # by part

    def claim(self, part: Part, claim: Claim) -> None:
        self.claims[part] = claim.weakened_by(self.claims.get(part, claim))


def status(has_findings: bool, gaps: Sequence[Gap]) -> Literal["pass", "fail", "error"]:
    if has_findings:
        return "fail"
    if all(gap.is_known for gap in gaps):
        return "pass"
    return "error"


def joined(gaps: Iterable[Gap]) -> list[Gap]:
    """One for each part and reason, with all of its layers and sizes."""
    found: dict[tuple, Gap] = {}
    for gap in gaps:
        key = (gap.part, gap.reason, gap.is_known, gap.is_whole)
        whole = found.setdefault(key, Gap(*key))
        whole.layers = sorted({*whole.layers, *gap.layers})
        whole.token_counts = sorted({*whole.token_counts, *gap.token_counts})
    return list(found.values())
