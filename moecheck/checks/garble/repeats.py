"""Finds the stretches of a text that repeat back to back, in linear time."""

from collections.abc import Iterator
from dataclasses import dataclass

_SEEDS = (4, 24)  # a short seed finds short repeats; a long one sees past repeats inside a long unit
_LOOK_BACK = 64


@dataclass(frozen=True)
class Repeat:
    start: int
    end: int
    unit: str

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def copies(self) -> float:
        return self.length / len(self.unit)


def find_repeats(text: str) -> Iterator[Repeat]:
    """Yield stretches with at least two copies of a unit. One stretch may come up more than once."""
    for seed in _SEEDS:
        yield from _scan(text, seed)


def _scan(text: str, seed: int) -> Iterator[Repeat]:
    """Take the distance to the last sight of `seed` characters as a period, and follow it until it breaks."""
    last_seen: dict[str, int] = {}
    period = start = 0
    for index in range(seed - 1, len(text) + 1):
        if period and (index == len(text) or text[index] != text[index - period]):
            if index - start >= 2 * period:
                yield Repeat(start, index, _shortest_unit(text[start : start + period]))
            period = 0
        gram = text[index - seed + 1 : index + 1]
        if not period and gram in last_seen:
            period = index - last_seen[gram]
            start = _rewind(text, index - period, period)
        last_seen[gram] = index


def _rewind(text: str, start: int, period: int) -> int:
    limit = max(0, start - _LOOK_BACK)
    while start > limit and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return start


def _shortest_unit(unit: str) -> str:
    return unit[: (unit + unit).find(unit, 1)]
