"""When a fault triggers, from the options of `--inject NAME:key=value,...`."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from moecheck.errors import UsageError, unknown_name

OPTIONS = ("layer", "expert", "tokens", "p", "after", "factor")
Ranges = tuple[range, ...]


@dataclass
class Trigger:
    layer: Ranges | None = None
    expert: int | None = None
    tokens: Ranges | None = None
    p: float = 1.0
    after: int = 0
    factor: float = 1.0
    position: int = 0
    _calls: int = 0
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    @classmethod
    def parse(cls, options: str, allowed: Sequence[str] = OPTIONS) -> Self:
        trigger = cls()
        for option in filter(None, options.split(",")):
            key, _, value = (part.strip() for part in option.partition("="))
            if key not in allowed:
                raise unknown_name("--inject option", key, allowed)
            try:
                setattr(trigger, key, _parse_value(key, value))
            except ValueError as error:
                example = "scale:layer=3+5,expert=2,tokens=1-16,p=0.5,after=100,factor=1.03"
                raise UsageError(f"--inject cannot use '{option}'. Write it like {example}.") from error
        return trigger

    def covers(self, layer: int) -> bool:
        return _within(layer, self.layer)

    def triggers(self, layer: int, tokens: int) -> bool:
        self._calls += 1
        due = self.covers(layer) and _within(tokens, self.tokens) and self._calls > self.after
        return due and self._random.random() < self.p


def _within(value: int, ranges: Ranges | None) -> bool:
    return ranges is None or any(value in span for span in ranges)


def _parse_value(key: str, text: str) -> Ranges | int | float:
    if key in ("layer", "tokens"):
        return tuple(_parse_range(part) for part in text.split("+"))
    value = int(text) if key in ("expert", "after", "position") else float(text)
    if not math.isfinite(value) or (key != "factor" and value < 0) or (key == "p" and not 0 < value <= 1):
        raise ValueError(text)
    if key == "position" and value < 1:
        raise ValueError(text)
    return value


def _parse_range(text: str) -> range:
    """3, 1-16, or 513- for no upper end."""
    first, dash, last = text.partition("-")
    span = range(int(first), (int(last or 2**62) if dash else int(first)) + 1)
    if not span:
        raise ValueError(text)
    return span
