"""Cells on this machine, one after another. Those with the same weights are forked from one process that holds them."""

import sys
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module

from moecheck.config.target import LOCAL_ENGINE
from moecheck.nightly.cells import Cell
from moecheck.nightly.child import CAN_FORK, SECONDS_TO_STOP, Send, child
from moecheck.nightly.isolation import Work, run_isolated
from moecheck.nightly.work import Outcome
from moecheck.reports.text import inert

WEIGHTS = {"engine", "model", "revision", "dtype", "device", "tp", "ep"}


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
    with suppress(TimeoutError), child(partial(_hold_weights, work, list(waiting)), fork=True) as holder:
        if holder.receive(waiting[0].allowance.timeout):
            while waiting and (outcome := holder.receive(waiting[0].allowance.timeout + 6 * SECONDS_TO_STOP)):
                yield waiting.pop(0), outcome


def _hold_weights(work: Work, cells: list[Cell], send: Send) -> None:
    """No kernel runs here, and what a cell does to the weights stays in its own copy of their pages."""
    with suppress(Exception):  # each cell meets it again, and reports it
        import_module("moecheck.engines.transformers.engine").preload(cells[0].recipe.target)
    send("loaded")
    for cell in cells:
        send(_run(work, cell))


def _run(work: Work, cell: Cell) -> Outcome:
    print(f"starting {inert(cell.name)}", file=sys.stderr, flush=True)
    return run_isolated(work, cell, fork=CAN_FORK)
