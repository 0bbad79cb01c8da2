"""Keeping a server full: a task's prompts go out in groups, and the next group as soon as one is answered."""

from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import as_completed
from dataclasses import replace
from itertools import groupby

import anyio

from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server.client import Overloaded
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.replies import Completion
from moecheck.progress import say

# The HTTP client's work for each request grows with its connections, and a process may have only 1,024 files.
MAX_CONNECTIONS = 256
CAUTIOUS = 64  # prompts in flight


def completions(dialect: Dialect, requests: Mapping[int, GenerateRequest]) -> Generator[tuple[int, Completion]]:
    """With each request's key, as they finish."""
    room, unanswered = dialect.target.server.concurrency, dict(requests)
    if dialect.facts.slots:  # twice as many keep it full, and more would only wait in its queue
        room = min(room, 2 * dialect.facts.slots)
    try:
        for index, completion in _in_flight(dialect, requests, room):
            del unanswered[index]
            yield index, completion
    except Overloaded:
        if (tried := min(room, len(requests))) <= CAUTIOUS:
            raise
        say(f"The server does not keep up with {tried} prompts at a time, so it gets {CAUTIOUS}.")
        yield from _in_flight(dialect, unanswered, CAUTIOUS)


def _in_flight(
    dialect: Dialect, requests: Mapping[int, GenerateRequest], room: int
) -> Iterator[tuple[int, Completion]]:
    """The client's own thread sends them, so the server does not wait while the caller grades replies."""
    if not requests:
        return
    size = -(-min(room, len(requests)) // MAX_CONNECTIONS)
    connections, failures = anyio.Semaphore(min(room // size, MAX_CONNECTIONS)), list[Exception]()

    async def send(group: list[int]) -> list[Completion]:
        async with connections:
            if failures:
                raise failures[0]
            try:
                return await dialect.complete([requests[index] for index in group])
            except Exception as error:
                failures.append(error)
                raise

    running = {dialect.client.submit(send, group): group for group in _groups(requests, size)}
    try:
        for future in as_completed(running):
            if future.exception():  # first, all that has been answered
                for other in [other for other in running if other.done() and not other.exception()]:
                    yield from zip(running.pop(other), other.result(), strict=True)
            yield from zip(running.pop(future), future.result(), strict=True)
    finally:
        for future in reversed(running):  # or each one's end would let the next be sent
            future.cancel()


def _groups(requests: Mapping[int, GenerateRequest], size: int) -> Iterator[list[int]]:
    """Neighbours that share their settings. A sampled request has a seed of its own."""
    for _, alike in groupby(requests, lambda index: replace(requests[index], prompt=[])):
        indices = list(alike)
        yield from (indices[start : start + size] for start in range(0, len(indices), size))
