"""All the cells of a history together: what the page and the Markdown lay out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, timedelta

from moecheck.config.matrix import AXES
from moecheck.reports.history.drift import slow_drift
from moecheck.reports.history.episodes import ABANDONED_AFTER, Episode
from moecheck.reports.history.kinds import KINDS
from moecheck.reports.history.schedule import SAME_NIGHT, Schedule
from moecheck.reports.history.standing import (
    FIXED,
    NEWLY_BROKEN,
    NOT_RECHECKED,
    NOT_RUN,
    PASSING,
    STATES,
    STILL_BROKEN,
    Standing,
)
from moecheck.reports.history.story import commit_of
from moecheck.store.history import Result

# A healthy cell that its job has not planned for this long has left the matrix. A broken one is waited for longer.
RETIRED_AFTER = timedelta(days=3)
SECTIONS = (NEWLY_BROKEN, STILL_BROKEN, NOT_RECHECKED, NOT_RUN, FIXED)
GRID_AXES = ("backend", "quant")


@dataclass
class Grid:
    title: str
    quants: list[str]
    rows: dict[str, list[Standing | None]]  # by backend, after the cell's name if it has one


class Overview:
    def __init__(self, results: Sequence[Result]) -> None:
        by_cell: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in results:
            by_cell[result.job, result.cell].append(result)
        self.latest, self.nights = results[-1], len({result.night for result in results})
        self.schedule = Schedule(results)
        everyone = [Standing(own, self.schedule.absence(own[-1])) for own in by_cell.values()]
        self.retired = [cell for cell in everyone if self._is_retired(cell)]
        self.cells = [cell for cell in everyone if cell not in self.retired]
        self._varying = _varying(self.cells)
        for cells, varying in ((self.cells, self._varying), (self.retired, _varying(everyone))):
            shown = [axis for axis in ("job", "name", *AXES) if axis in ("name", *varying, *GRID_AXES)]
            for cell in cells:
                cell.label = _words(cell.latest, shown)
        for cell in self.cells:
            cell.drift = [*cell.latest.drift, *slow_drift(cell.results, len(self.cells))]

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
        statuses = {cell.status for cell in self.cells}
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
        night, date = f"Night {self.latest.night}", f"{self.latest.started.astimezone(UTC):%Y-%m-%d}"
        if date not in night:
            night += f" ({date})"
        parts = [night, _counted(len(self.cells), "cell"), _counted(self.nights, "night")]
        tonight = (cell.latest for cell in self.cells if self.latest.started - cell.latest.started < SAME_NIGHT)
        commits = {f"commit {commit_of(result)}" for result in tonight if result.commit}
        return " · ".join([*parts, *sorted(commits)])

    @property
    def missed(self) -> dict[str, list[Standing]]:
        """The cells that were not run and have no problem to tell of, by the reason."""
        groups = defaultdict(list)
        for cell in self.in_state(NOT_RUN):
            if not cell.unresolved:
                groups[cell.why_unknown].append(cell)
        return groups

    @property
    def no_longer_run(self) -> list[tuple[Standing, str]]:
        """The cells that have left the matrix, and the failing checks that have left a cell. The broken come first."""
        lines = [(cell, _left_broken(cell.abandoned, "A check")) for cell in self.cells if cell.abandoned]
        newest_first = sorted(self.retired, key=lambda cell: cell.latest.started, reverse=True)
        lines += [(cell, _left_broken(cell.unresolved, "The cell")) for cell in newest_first if cell.unresolved]
        return lines + [
            (cell, f"Last run on night {cell.latest.night}.") for cell in newest_first if not cell.unresolved
        ]

    def by_kind(self, state: str) -> dict[str, list[Standing]]:
        """Without the cells in `missed`. Only those that are broken tonight have a kind."""
        kinds: dict[str, list[Standing]] = {kind: [] for kind in KINDS}
        for cell in self.in_state(state):
            if state != NOT_RUN or cell.unresolved:
                kinds.setdefault(cell.latest.kind if state in (NEWLY_BROKEN, STILL_BROKEN) else "", []).append(cell)
        return {kind: cells for kind, cells in kinds.items() if cells}

    def grids(self) -> list[Grid]:
        others = [axis for axis in ("job", *AXES) if axis not in GRID_AXES and (axis != "job" or axis in self._varying)]
        groups: dict[str, dict[tuple[str, str], Standing]] = defaultdict(dict)
        for cell in self.cells:
            title, backend, quant = (_words(cell.latest, axes) for axes in (others, ["name", "backend"], ["quant"]))
            groups[title][backend, quant] = cell
        return [_grid(title, cells) for title, cells in groups.items()]

    def _is_retired(self, cell: Standing) -> bool:
        return self.schedule.behind_its_job(cell.latest) > (ABANDONED_AFTER if cell.unresolved else RETIRED_AFTER)


def _varying(cells: Sequence[Standing]) -> list[str]:
    return [axis for axis in ("job", *AXES) if len({getattr(cell.latest, axis) for cell in cells}) > 1]


def _left_broken(episodes: Sequence[Episode], what: str) -> str:
    episode = max(episodes, key=lambda each: each.last.started)
    return f"{what} was broken on night {episode.last.night}, and was never rechecked: {episode.problem.reason}"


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
