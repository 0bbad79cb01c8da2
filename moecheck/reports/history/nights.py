"""One cell's nights on the page: the data of its trends, and its table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from moecheck.reports.history.episodes import checks_behind, checks_of
from moecheck.reports.history.standing import word_for
from moecheck.reports.history.units import number, unit_of, with_unit
from moecheck.reports.text import inert
from moecheck.store.history import Figure, Result


@dataclass
class Nights:
    results: list[Result]  # oldest first

    @cached_property
    def latest_figures(self) -> dict[str, Figure]:
        return {name: figure for result in self.results for name, figure in result.figures.items()}

    @cached_property
    def _checks(self) -> list[str]:
        return list(dict.fromkeys(check for result in self.results for check in checks_of(result)))

    def trends(self) -> dict[str, Any]:
        figures = [
            [inert(name), [_rounded(result.figures.get(name)) for result in self.results], unit_of(name)]
            for name in self.latest_figures
        ]
        failed = [index for index, result in enumerate(self.results) if result.is_broken]
        return {"nights": [inert(result.night) for result in self.results], "failed": failed, "figures": figures}

    def word(self, result: Result) -> str:
        """A pass says what it left out of the cell's other nights."""
        if result.status != "pass":
            return word_for(result)
        known = checks_behind(self.latest_figures) if result.judged is None else self._checks
        done = (*checks_of(result), *result.skipped)
        left_out = [check for check in known if check not in done]
        return word_for(result) + (f", without {', '.join(left_out)}" if left_out else "")

    def heading(self, name: str) -> str:
        """The figure's latest limits, and its unit."""
        return with_unit(name, _limits(name, self.latest_figures[name]))

    def values(self, result: Result) -> list[tuple[str, str, bool]]:
        """For each figure: its value, its limits if they are not the heading's, and whether it is to be marked."""
        values = []
        for name, latest in self.latest_figures.items():
            if (figure := result.figures.get(name)) is None:
                values.append(("–", "", False))
                continue
            limits = "" if (figure.low, figure.high) == (latest.low, latest.high) else _limits(name, figure)
            values.append((number(name, figure.value), limits, result.is_broken and figure.is_beyond_limits))
        return values


def _limits(name: str, figure: Figure) -> str:
    if figure.high is None:
        return ""
    if figure.low is None:
        return f"limit {number(name, figure.high)}"
    return f"{number(name, figure.low)} to {number(name, figure.high)}"


def _rounded(figure: Figure | None) -> list[float] | None:
    """The value, then the limit or both ends of the band."""
    if figure is None:
        return None
    digits = 3 if figure.is_distance else 4
    return [float(f"{value:.{digits}g}") for value in (figure.value, figure.low, figure.high) if value is not None]
