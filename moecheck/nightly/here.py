"""Cells on this machine, one after another. Those with the same weights are forked from one process that holds them."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection

from moecheck.config.target import LOCAL_ENGINE
from moecheck.errors import Stopped
from moecheck.nightly.cells import Cell
from moecheck.nightly.isolation import Work, run_isolated
from moecheck.nightly.work import Outcome
from moecheck.progress import say
from moecheck.reports.text import inert
from moecheck.supervision.child import CAN_FORK, Child

WEIGHTS = {"engine", "model", "revision", "dtype", "device", "tp", "ep"}
SECONDS_TO_REPORT = 120  # past a cell's own time-out, to stop it and to judge what it left


def run_here(work: Work, cells: Sequence[Cell]) -> Generator[tuple[Cell, Outcome]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.recipe.target.model_dump_json(include=WEIGHTS)].append(cell)
    for waiting in groups.values():
        if CAN_FORK and len(waiting) > 1 and waiting[0].recipe.target.engine == LOCAL_ENGINE:
            yield from _with_shared_weights(work, waiting)
        for cell in waiting:
            yield cell, _run(work, cell)


def _with_shared_weights(work: Work, waiting: list[Cell]) -> Iterator[tuple[Cell, Outcome]]:
    """Takes from `waiting` what is done. If the process that holds the weights is lost, the rest load their own."""
    seconds = max(cell.allowance.timeout for cell in waiting) + SECONDS_TO_REPORT
    with (
        suppress(TimeoutError, Stopped),
        closing(Child(partial(_hold_weights, work, list(waiting)), fork=True)) as holder,
    ):
        holder.receive(seconds)
        while waiting:
            outcome = holder.receive(seconds)
            yield waiting.pop(0), outcome


def _hold_weights(work: Work, cells: list[Cell], pipe: Connection) -> None:
    """No kernel runs here, and what a cell does to the weights stays in its own copy of their pages."""
    with suppress(Exception):  # each cell meets it again, and reports it
        import_module("moecheck.engines.transformers.preloading").preload(cells[0].recipe.target)
    pipe.send("loaded")
    for cell in cells:
        pipe.send(_run(work, cell))


def _run(work: Work, cell: Cell) -> Outcome:
    say(f"starting {inert(cell.name)}")
    return run_isolated(work, cell, fork=CAN_FORK)
