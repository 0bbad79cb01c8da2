"""Progress of long work, on standard error: a bar on a terminal, a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from moecheck.supervision.calls import heartbeat

Advance = Callable[[int], None]
Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 15
SECONDS_BETWEEN_REMINDERS = 60  # of a wait whose stage has not changed
CONSOLE = Console(stderr=True)  # one for all bars, so that they can nest


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        yield _PlainLines(label, total).advance
        return
    with Progress(console=CONSOLE, transient=True, speed_estimate_period=600) as bar:
        task = bar.add_task(escape(label), total=total)

        def advance(steps: int) -> None:
            heartbeat()
            bar.advance(task, steps)

        yield advance


@contextmanager
def waiting(label: str) -> Iterator[Callable[[str], None]]:
    """For work of unknown length. Call what it yields now and then, with the stage that the work is in."""
    if not sys.stderr.isatty():
        yield _PlainStages(label).show
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=CONSOLE, transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda stage: bar.update(task, description=_with_stage(label, stage))


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def unreported(steps: int) -> None:
    """An Advance for work that nobody watches."""


def track(label: str, items: Sequence[Item]) -> Iterator[Item]:
    with progress(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


class _PlainLines:
    def __init__(self, label: str, total: int | None) -> None:
        self.label, self.total, self.done = label, total, 0
        self.started = self.printed = time.monotonic()
        say(f"{label} ...")

    def advance(self, steps: int) -> None:
        heartbeat()
        self.done += steps
        now = time.monotonic()
        if self.total and 0 < self.done < self.total and now - self.printed >= SECONDS_BETWEEN_LINES:
            self.printed = now
            left = (now - self.started) * (self.total - self.done) / self.done
            say(f"{self.label}: {self.done / self.total:.0%}, about {left:.0f} s left")


class _PlainStages:
    def __init__(self, label: str) -> None:
        self.label, self.stage = label, ""
        self.started = self.printed = time.monotonic()
        say(f"{label} ...")

    def show(self, stage: str) -> None:
        now = time.monotonic()
        pause = SECONDS_BETWEEN_REMINDERS if stage == self.stage else SECONDS_BETWEEN_LINES
        if now - self.printed >= pause:
            self.printed, self.stage = now, stage
            say(f"{_with_stage(self.label, stage)}, {now - self.started:.0f} s so far")


def _with_stage(label: str, stage: str) -> str:
    return f"{label}: {stage}" if stage else label
