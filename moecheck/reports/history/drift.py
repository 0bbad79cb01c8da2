"""A figure that moves one way over many nights, each of which passes."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import median_low

import numpy as np

from moecheck.reports.history.units import number, with_unit
from moecheck.store.history import Figure, Result

FEWEST_NIGHTS = 6
WINDOWS = (20, 90, 365)  # nights: a fresh slope is lost in a long flat past, and a gentle one in a short one
FALSE_ALARMS = 0.01  # for a whole report
# The least move worth a look: of a distance's limit, of the half-width of a score's band, or of the value itself.
SHARE_OF_LIMIT, SHARE_OF_BAND, SHARE_OF_VALUE = 0.1, 0.5, 0.02


def slow_drift(results: Sequence[Result], cells: int) -> Iterator[str]:
    """Over the passing nights since the baseline last changed. The report's `cells` share its false alarms."""
    passing = [result for result in results if result.status == "pass"]
    if not passing:
        return
    baseline = passing[-1].versions.get("baseline")
    recent = list(takewhile(lambda result: result.versions.get("baseline") == baseline, reversed(passing)))[::-1]
    for name, figure in recent[-1].figures.items():
        nights = [result for result in recent if name in result.figures]
        sizes = sorted({min(size, len(nights)) for size in WINDOWS}, reverse=True)
        alpha = FALSE_ALARMS / (cells * len(recent[-1].figures) * len(sizes))
        for window in (nights[-size:] for size in sizes):
            if move := _move(name, np.array([result.figures[name].value for result in window]), figure, alpha):
                span = f"over {len(window)} passing nights since {window[0].night}"
                yield f"{name} {move} {span}{_against(name, figure)}."
                break


def _move(name: str, values: np.ndarray, figure: Figure, alpha: float) -> str | None:
    if len(values) < FEWEST_NIGHTS:
        return None
    early, middle, late = (median_low(third) for third in np.array_split(values, 3))
    # One step is no drift, and greedy decoding repeats any step night after night, which no test should count.
    is_gradual = early < middle < late or (early > middle > late and not figure.is_distance)
    if not is_gradual or abs(late - early) < _min_move(figure):
        return None
    from scipy.stats import kendalltau  # slow to import, and seldom needed

    if kendalltau(np.arange(len(values)), values).pvalue > alpha:
        return None
    span = with_unit(name, f"{number(name, early)} to {number(name, late)}")
    return f"{'rose' if late > early else 'fell'} from about {span}"


def _min_move(figure: Figure) -> float:
    if figure.high is None:
        return SHARE_OF_VALUE * abs(figure.value)
    return SHARE_OF_LIMIT * figure.high if figure.low is None else SHARE_OF_BAND * (figure.high - figure.low) / 2


def _against(name: str, figure: Figure) -> str:
    return f"; its limit is {number(name, figure.high or 0)}" if figure.is_distance else ""
