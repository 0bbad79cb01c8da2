"""One cell's nights on the page: the data of its trends, and its table."""

from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from moecheck.reports.history.episodes import checks_of
from moecheck.reports.history.standing import word_for
from moecheck.reports.text import inert
from moecheck.store.history import Figure, Result

PERCENT = "%"
UNITS = {"worst error": PERCENT, "mean KL": "nats", "acceptance length": "tokens a step"}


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
            [inert(name), [_rounded(result.figures.get(name)) for result in self.results], _unit(name)]
            for name in self.latest_figures
        ]
        failed = [number for number, result in enumerate(self.results) if result.is_broken]
        return {"nights": [inert(result.night) for result in self.results], "failed": failed, "figures": figures}

    def word(self, result: Result) -> str:
        """A pass says what it left out of the cell's other nights."""
        if result.status != "pass":
            return word_for(result)
        left_out = [check for check in self._checks if check not in (*checks_of(result), *result.skipped)]
        return word_for(result) + (f", without {', '.join(left_out)}" if left_out else "")

    def heading(self, name: str) -> str:
        """The figure's latest limits, and its unit."""
        unit = _unit(name)
        return " ".join(filter(None, [_limits(name, self.latest_figures[name]), unit if unit != PERCENT else ""]))

    def values(self, result: Result) -> list[tuple[str, str, bool]]:
        """For each figure: its value, its limits if they are not the heading's, and whether it is to be marked."""
        values = []
        for name, latest in self.latest_figures.items():
            if (figure := result.figures.get(name)) is None:
                values.append(("–", "", False))
                continue
            limits = "" if (figure.low, figure.high) == (latest.low, latest.high) else _limits(name, figure)
            values.append((_number(name, figure.value), limits, result.is_broken and figure.is_beyond_limits))
        return values


def _unit(name: str) -> str:
    return UNITS.get(name.partition(": ")[2].removesuffix(" from the first baseline"), "")


def _number(name: str, number: float) -> str:
    if _unit(name) == PERCENT:
        return f"{Decimal(f'{number * 100:.3g}'):f}%"
    return f"{number:.3g}" if _unit(name) else f"{number:.4g}"


def _limits(name: str, figure: Figure) -> str:
    if figure.high is None:
        return ""
    if figure.low is None:
        return f"limit {_number(name, figure.high)}"
    return f"{_number(name, figure.low)} to {_number(name, figure.high)}"


def _rounded(figure: Figure | None) -> list[float] | None:
    """The value, then the limit or both ends of the band."""
    if figure is None:
        return None
    digits = 3 if figure.is_distance else 4
    return [float(f"{number:.{digits}g}") for number in (figure.value, figure.low, figure.high) if number is not None]
