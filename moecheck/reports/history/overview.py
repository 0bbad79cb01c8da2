"""All the cells of a history together: what the page and the Markdown lay out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from moecheck.config.matrix import AXES
from moecheck.reports.history.drift import slow_drift
from moecheck.reports.history.kinds import KINDS
from moecheck.reports.history.standing import FIXED, NEWLY_BROKEN, NOT_RUN, PASSING, STATES, STILL_BROKEN, Standing
from moecheck.reports.wording import COMMIT_SHOWN
from moecheck.store.history import Result

# A cell that its job has not planned for this long has left the matrix. A night of a few cells hides no other.
RETIRED_AFTER = timedelta(days=3)
SECTIONS = (NEWLY_BROKEN, STILL_BROKEN, NOT_RUN, FIXED)
GRID_AXES = ("backend", "quant")


@dataclass
class Grid:
    title: str
    quants: list[str]
    rows: dict[str, list[Standing | None]]  # by backend


class Overview:
    def __init__(self, results: Sequence[Result]) -> None:
        by_cell: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in results:
            by_cell[result.job, result.cell].append(result)
        newest = {result.job: result.started for result in results}
        current = [own for own in by_cell.values() if newest[own[-1].job] - own[-1].started <= RETIRED_AFTER]
        self.latest, self.nights = results[-1], len({result.night for result in results})
        self._varying = [axis for axis in ("job", *AXES) if len({getattr(own[-1], axis) for own in current}) > 1]
        labelled = [axis for axis in ("job", *AXES) if axis in (*self._varying, *GRID_AXES)]
        self.cells = [
            Standing(own, _words(own[-1], labelled), [*own[-1].drift, *slow_drift(own, len(current))])
            for own in current
        ]

    def in_state(self, *states: str) -> list[Standing]:
        return [cell for cell in self.cells if cell.state in states]

    @property
    def drifting(self) -> list[Standing]:
        return [cell for cell in self.cells if cell.drift]

    @property
    def gravest_first(self) -> list[Standing]:
        return sorted(self.cells, key=lambda cell: (STATES.index(cell.state), not cell.drift))

    @property
    def outcome(self) -> str:
        statuses = {cell.latest.status for cell in self.cells}
        if "fail" in statuses:
            return "fail"
        return "error" if statuses & {"error", "pending"} or "pass" not in statuses else "pass"

    @property
    def headline(self) -> str:
        troubles = [(len(self.in_state(state)), state) for state in SECTIONS if state != FIXED and self.in_state(state)]
        if not troubles:
            passing = len(self.in_state(PASSING, FIXED))
            verb = "passes" if passing == 1 else "pass"
            return f"{passing} of {_counted(len(self.cells), 'cell')} {verb}"
        (count, state), *others = troubles
        return ", ".join([f"{_counted(count, 'cell')} {state}", *(f"{count} {state}" for count, state in others)])

    @property
    def scope(self) -> str:
        parts = [f"Night {self.latest.night}", _counted(len(self.cells), "cell"), _counted(self.nights, "night")]
        tonight = (cell.latest for cell in self.cells if cell.latest.started == self.latest.started)
        commits = {f"commit {result.commit[:COMMIT_SHOWN]}" for result in tonight if result.commit}
        return " · ".join([*parts, *sorted(commits)])

    def by_kind(self, state: str) -> dict[str, list[Standing]]:
        kinds: dict[str, list[Standing]] = {kind: [] for kind in KINDS}
        for cell in self.in_state(state):
            kinds.setdefault(cell.latest.kind, []).append(cell)
        return {kind: cells for kind, cells in kinds.items() if cells}

    def grids(self) -> list[Grid]:
        others = [axis for axis in ("job", *AXES) if axis not in GRID_AXES and (axis != "job" or axis in self._varying)]
        groups: dict[str, dict[tuple[str, str], Standing]] = defaultdict(dict)
        for cell in self.cells:
            title, backend, quant = (_words(cell.latest, axes) for axes in (others, ["backend"], ["quant"]))
            groups[title][backend, quant] = cell
        return [_grid(title, cells) for title, cells in groups.items()]


def _grid(title: str, cells: dict[tuple[str, str], Standing]) -> Grid:
    backends, quants = (list(dict.fromkeys(values)) for values in zip(*cells, strict=True))
    return Grid(title, quants, {backend: [cells.get((backend, quant)) for quant in quants] for backend in backends})


def _words(result: Result, axes: Iterable[str]) -> str:
    sizes = {axis: f"{axis} {size}" if size > 1 else "" for axis, size in (("tp", result.tp), ("ep", result.ep))}
    words = {"backend": result.backend or "default", **sizes} | (
        {"quant": "unquantized"} if result.quant == "none" else {}
    )
    return " · ".join(filter(None, (words.get(axis, getattr(result, axis)) for axis in axes)))


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
