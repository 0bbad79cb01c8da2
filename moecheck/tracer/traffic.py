"""The requests that take a server down each of its paths. They are seeded windows of one text. This needs no torch."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Token = TypeVar("Token")

SHORT_PROMPT = 4
DECODE_TOKENS = 8
LOGGED_REPLY_TOKENS = 32
SHARED_PREFIX = 264  # more than a block of 256
ROWS_OF_A_SIZE = 32  # so that a steady factor shows in the steps of that size alone
FOLLOWED, FOLLOWED_IN_A_FULL_BATCH = 8, 128  # requests. The others only fill the step
WHOLE_PREFILL, EDGE = 64, 16  # of a longer prompt that is sent for its size alone, the first and last rows are kept
DECODE_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 17, 33, 65)
PREFILL_SIZES = (2, 3, 5, 8, 17, 33, 64, 129, 257)
BOUNDARIES = (64, 256, 1024, 2048, 4096, 8192, 16384, 32768)  # of positions, each crossed while decoding


@dataclass(frozen=True)
class ServerLimits:
    max_position: int  # a request's prompt and reply together
    max_requests: int  # in one step of one replica
    graph_sizes: Sequence[int] = ()
    replicas: int = 1


@dataclass(frozen=True)
class Batch:
    """One HTTP request."""

    prompts: list[list[int]]
    max_tokens: int
    followed: Sequence[int] = (0,)  # the prompts whose rows are tapped


@dataclass(frozen=True)
class Wave:
    """Each batch is sent once the one before has been prefilled. They share a prefix cache, which starts empty."""

    batches: list[Batch]
    edge: int | None = None


class Windows(Generic[Token]):
    """Of one text, which begins again at its end. `opening` is what the tokenizer puts before any text."""

    def __init__(self, text: Sequence[Token], opening: Sequence[Token], seed: int) -> None:
        self._text, self._opening, self.random = text, list(opening), random.Random(seed)

    def prompt(self, length: int) -> list[Token]:
        return (self._opening + self.window(length))[:length]

    def window(self, length: int) -> list[Token]:
        start = self.random.randrange(len(self._text))
        return [self._text[(start + offset) % len(self._text)] for offset in range(length)]


def last_positions(max_position: int, decoded: int) -> list[int]:
    """Of sequences that cross each boundary within their last `decoded` tokens, and of the longest."""
    crossing = [boundary + decoded // 2 for boundary in BOUNDARIES]
    return [*(end for end in crossing if end < max_position), max_position]


class Traffic:
    def __init__(self, windows: Windows[int], limits: ServerLimits, logged: Sequence[list[int]] = ()) -> None:
        """`logged` are the prompts of the user's own requests."""
        self._prompt, self._window, self._limits, self._logged = windows.prompt, windows.window, limits, logged

    def waves(self, decoded_rows: Callable[[int], int]) -> Iterator[Wave]:
        """`decoded_rows` tells how many were tapped so far in decode steps of so many requests."""
        yield self._mixed_and_cached()
        for end in last_positions(self._limits.max_position, DECODE_TOKENS):
            yield Wave([Batch([self._prompt(end - DECODE_TOKENS)], DECODE_TOKENS)])
        for size in self._sizes(PREFILL_SIZES, self._limits.max_position - 1):
            yield Wave([Batch([self._prompt(size)], 1)], edge=EDGE if size > WHOLE_PREFILL else None)
        full = self._limits.max_requests
        yield self._decoding(full, 4 * DECODE_TOKENS if full > FOLLOWED else DECODE_TOKENS, FOLLOWED_IN_A_FULL_BATCH)
        for size in reversed(self._sizes(DECODE_SIZES, full)):
            tokens = max(DECODE_TOKENS, ROWS_OF_A_SIZE // size + 3)
            # Requests arrive one by one, and the first may be done before the last has begun.
            for attempt in (tokens, 4 * tokens):
                if decoded_rows(size) < ROWS_OF_A_SIZE:
                    yield self._decoding(size, attempt, FOLLOWED)
        if prompts := [prompt[LOGGED_REPLY_TOKENS - self._limits.max_position :] for prompt in self._logged]:
            yield Wave([Batch(prompts, LOGGED_REPLY_TOKENS, range(len(prompts)))])
        # Again, so that a fault which comes with time is not taken for one of the last sizes.
        yield self._mixed_and_cached()

    def _mixed_and_cached(self) -> Wave:
        """While one request decodes, others are prefilled, and the last of them begin as that one does."""
        first, copies = self._prompt(SHARED_PREFIX + 5), self._limits.replicas
        others = [self._prompt(length) for length in (19, 37)]
        sharing = [first[:SHARED_PREFIX] + self._window(21) for _ in range(2 * copies)]
        return Wave(
            [
                Batch([first] * copies, 6 * DECODE_TOKENS, range(copies)),
                Batch(others, DECODE_TOKENS, range(len(others))),
                Batch(sharing, DECODE_TOKENS, range(len(sharing))),
            ]
        )

    def _decoding(self, size: int, max_tokens: int, most_followed: int) -> Wave:
        count = size * self._limits.replicas
        followed = min(count, most_followed)
        # Spread evenly and with both ends, since a step's last rows lie beside its padding.
        places = sorted({round(index * (count - 1) / max(followed - 1, 1)) for index in range(followed)})
        prompts = [self._prompt(SHORT_PROMPT) for _ in range(count)]
        return Wave([Batch(prompts, max_tokens, places)])

    def _sizes(self, usual: Sequence[int], most: int) -> list[int]:
        """With each captured size, and one less, which is padded to it."""
        captured = self._limits.graph_sizes
        return sorted(size for size in {*usual, *captured, *(size - 1 for size in captured)} if 0 < size <= most)
