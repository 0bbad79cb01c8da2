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
        """For each figure: its value, what the heading does not say of it, and whether it is to be marked."""
        values = []
        for name, latest in self.latest_figures.items():
            if (figure := result.figures.get(name)) is None:
                values.append(("–", "", False))
                continue
            remarks = [figure.statistic]
            if figure.limits != latest.limits:
                remarks.append(_limits(name, figure) or "no limit stored")
            remark = ", ".join(filter(None, remarks))
            values.append((number(name, figure.value), remark, result.is_broken and figure.is_beyond_limits))
        return values


def _limits(name: str, figure: Figure) -> str:
    low, high = figure.limits
    if low is not None:
        return f"lowest passing {number(name, low)}"
    if high is None:
        return ""
    return f"{'limit' if figure.is_distance else 'highest passing'} {number(name, high)}"


def _rounded(figure: Figure | None) -> list[float | None] | None:
    """The value, then a distance's limit, or the lowest and the highest passing score."""
    if figure is None:
        return None
    if figure.is_distance:
        return [float(f"{value:.3g}") for value in (figure.value, figure.high)]
    return [None if value is None else float(f"{value:.4g}") for value in (figure.value, *figure.limits)]
