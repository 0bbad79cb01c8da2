"""Finds the stretches of a text that repeat back to back, in linear time."""

from collections.abc import Iterator
from typing import NamedTuple

_LOOK_BACK = 64


class Repeat(NamedTuple):
    start: int
    end: int
    unit: str
    copies: float


def find_repeats(text: str) -> list[Repeat]:
    """Return stretches with over two and a half copies of a unit. One stretch may come up more than once."""
    # The long seed sees past repeats inside a long unit.
    return [repeat for seed in (4, 24) for repeat in _scan(text, seed) if repeat.copies > 2.5]


def _scan(text: str, seed: int) -> Iterator[Repeat]:
    """Take the distance to the last sight of `seed` characters as a period, and follow it until it breaks."""
    last_seen: dict[str, int] = {}
    period = start = 0
    for index in range(seed - 1, len(text) + 1):
        if period and (index == len(text) or text[index] != text[index - period]):
            if index - start >= 2 * period:
                cycle = text[start : start + period]
                unit = cycle[: (cycle + cycle).find(cycle, 1)]
                yield Repeat(start, index, unit, (index - start) / len(unit))
            period = 0
        gram = text[index - seed + 1 : index + 1]
        if not period and gram in last_seen:
            period = index - last_seen[gram]
            start = index - period
            while start > max(0, index - period - _LOOK_BACK) and text[start - 1] == text[start - 1 + period]:
                start -= 1
        last_seen[gram] = index
