"""Each problem of a cell, followed from the night that first showed it to one that could have and did not."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from moecheck.causes import Cause
from moecheck.compare.verdict import INCONCLUSIVE
from moecheck.reports.history.kinds import CANNOT_RUN, CRASHED, MAX_PROBLEMS, OTHER_RAN, TIMED_OUT, gravity
from moecheck.store.history import Problem, Result

# A problem that no night has looked for in this long went with its check or its cell. It is listed, and not counted.
ABANDONED_AFTER = timedelta(days=30)
ALLOW_GARBLED = "--allow-garbled"


@dataclass(eq=False)
class Episode:
    problem: Problem  # as it was last seen
    first: Result
    last: Result
    gone: Result | None = None  # the first later night that rules it out

    def is_abandoned_by(self, night: Result) -> bool:
        return night.started - self.last.started > ABANDONED_AFTER

    def last_without(self, results: Sequence[Result]) -> Result | None:
        earlier = (night for night in reversed(results) if night.started < self.first.started)
        return next((night for night in earlier if _rules_out(night, self.problem, self.first)), None)


def follow(results: Sequence[Result]) -> tuple[list[Episode], list[Result]]:
    """Every episode, oldest first; and the broken nights since the cell was last known to be healthy before tonight."""
    episodes: list[Episode] = []
    unresolved: list[Episode] = []
    bad_nights: list[Result] = []
    for night in results:
        for problem in problems_of(night):
            if known := next((each for each in unresolved if _continues(each, problem, night)), None):
                known.problem, known.last = problem, night
            else:
                episodes.append(Episode(problem, night, night))
                unresolved.append(episodes[-1])
        for each in unresolved:
            if each.last is not night and _rules_out(night, each.problem, each.last):
                each.gone = night
        unresolved = [each for each in unresolved if not each.gone]
        is_healthy = night.status == "pass" and all(each.is_abandoned_by(night) for each in unresolved)
        if night.is_broken:
            bad_nights.append(night)
        elif is_healthy and night is not results[-1]:
            bad_nights = []
    return episodes, bad_nights


def problems_of(night: Result) -> list[Problem]:
    """Release 1 kept only the gravest, and not its check."""
    if not night.is_broken:
        return []
    return night.problems or [Problem(kind=night.kind, reason=night.reason)]


def checks_of(night: Result) -> dict[str, int]:
    """Those that were judged, with a task's items. For a night of release 1, those that left a figure."""
    if night.judged is not None:
        return night.judged
    return dict.fromkeys(checks_behind(night.figures), 0)


def checks_behind(figures: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(": ")[0] for name in figures))


def not_rechecked(night: Result, problem: Problem, seen: Result) -> list[str]:
    """What showed the problem on the night `seen`, and `night` has not done as fully."""
    if problem.kind == OTHER_RAN:
        return [f"evidence of {name}" for name in night.unverified if name not in seen.unverified]
    done, needed = checks_of(night), checks_of(seen)
    if not seen.problems:  # it is known by its figures alone, so compare like with like
        done = dict.fromkeys(checks_behind(night.figures), 0) | done
    lacking = []
    is_excused = ALLOW_GARBLED in night.command and ALLOW_GARBLED not in seen.command
    if is_excused and problem.signature.endswith(Cause.GARBLED):
        lacking.append("garbling (which it allowed)")
    for check in _suspects(problem, seen):
        items = needed.get(check, 0)
        if check not in done:
            lacking.append(check)
        elif 0 < done[check] < items:
            lacking.append(f"{check} on all {items} items (only on {done[check]})")
    return lacking


def _suspects(problem: Problem, seen: Result) -> list[str]:
    """The check that found it. For a night of release 1, those that may have."""
    if seen.problems:
        return [problem.check] if problem.check else []
    if problem.kind in (CRASHED, TIMED_OUT, CANNOT_RUN):  # its figures are of the checks that came before the trouble
        return []
    return checks_behind([name for name, figure in seen.figures.items() if figure.is_beyond_limits] or seen.figures)


def _continues(episode: Episode, problem: Problem, night: Result) -> bool:
    return episode.last is not night and _is_same(episode.problem, episode.last, problem, night)


def _is_same(problem: Problem, night: Result, other: Problem, other_night: Result) -> bool:
    has_signatures = bool(night.problems and other_night.problems)
    return problem.kind == other.kind and (problem.signature == other.signature or not has_signatures)


def _rules_out(night: Result, problem: Problem, seen: Result) -> bool:
    """Whether `night` would have shown the problem that the night `seen` had, and did not."""
    if night.status == "skipped":  # the recipe expects it to be unavailable
        return problem.kind == CANNOT_RUN
    if any(_is_same(problem, seen, other, night) for other in problems_of(night)):
        return False
    if any((other.check, other.kind) == (problem.check, INCONCLUSIVE) for other in night.problems):
        return False
    if night.is_broken and night.problems:
        may_hide_it = not night.judged or sum(other.check == problem.check for other in night.problems) >= MAX_PROBLEMS
    elif night.is_broken:
        may_hide_it = night.status == "error" or gravity(night.kind) < gravity(problem.kind)
    else:
        may_hide_it = night.status == "pending"
    return not may_hide_it and not not_rechecked(night, problem, seen)
