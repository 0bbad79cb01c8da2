"""Where one cell stands after its latest night."""

from dataclasses import dataclass, field
from functools import cached_property

from moecheck.reports.history.episodes import Episode, follow, not_rechecked
from moecheck.reports.wording import STATUS_WORDS
from moecheck.store.history import Result
from moecheck.store.snapshot import digest

NEWLY_BROKEN, STILL_BROKEN, FIXED = "newly broken", "still broken", "fixed"
NOT_RECHECKED, NOT_RUN, PASSING, UNAVAILABLE = "not rechecked", "not run", "passing", "unavailable, as expected"
STATES = (NEWLY_BROKEN, STILL_BROKEN, NOT_RECHECKED, NOT_RUN, FIXED, PASSING, UNAVAILABLE)


@dataclass(eq=False)
class Standing:
    results: list[Result]  # oldest first
    absence: str  # why its latest result is not tonight's
    label: str = ""
    drift: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.episodes, self.bad_nights = follow(self.results)

    @property
    def latest(self) -> Result:
        return self.results[-1]

    @property
    def anchor(self) -> str:
        """The same on every night, so that a link keeps its target."""
        return f"cell-{digest([self.latest.job, self.latest.cell])[:10]}"

    @property
    def word(self) -> str:
        return self.state if self.state in (NOT_RUN, NOT_RECHECKED) else word_for(self.latest)

    @property
    def status(self) -> str:
        """As a result's, but a result that is old or partial does not pass."""
        return {NOT_RUN: "pending", NOT_RECHECKED: "error"}.get(self.state, self.latest.status)

    @cached_property
    def state(self) -> str:
        if self.absence or self.latest.status == "pending":
            return NOT_RUN
        if self.latest.is_broken:
            return NEWLY_BROKEN if self.first_bad is self.latest else STILL_BROKEN
        if self.unresolved:
            return NOT_RECHECKED
        if self.latest.status == "skipped":
            return UNAVAILABLE
        return FIXED if self.bad_nights and self.resolved_tonight else PASSING

    @cached_property
    def unresolved(self) -> list[Episode]:
        return [each for each in self.episodes if not each.gone and not each.is_abandoned_by(self.latest)]

    @property
    def abandoned(self) -> list[Episode]:
        return [each for each in self.episodes if not each.gone and each.is_abandoned_by(self.latest)]

    @property
    def resolved_tonight(self) -> list[Episode]:
        return [each for each in self.episodes if each.gone is self.latest]

    @cached_property
    def first_bad(self) -> Result | None:
        """A night with no verdict does not show that the code was broken by then, so a failure counts before it."""
        failures = [result for result in self.bad_nights if result.status == "fail"]
        return next(iter(failures or self.bad_nights), None)

    @property
    def why_unknown(self) -> str:
        """For a cell that is not run or not rechecked."""
        if self.state == NOT_RUN:
            why = self.absence or f"Night {self.latest.night} was interrupted, or is still running."
            return f"It was broken when it last ran. {why}" if self.unresolved else why
        if self.state != NOT_RECHECKED:
            return ""
        if self.latest.status == "skipped":
            return "It was broken when it last ran, and is now unavailable."
        lacking = (name for each in self.unresolved for name in not_rechecked(self.latest, each.problem, each.last))
        return f"What ran passes, but night {self.latest.night} did not recheck {', '.join(dict.fromkeys(lacking))}."


def word_for(result: Result) -> str:
    word = "unavailable" if result.status == "skipped" else result.kind or STATUS_WORDS[result.status]
    words = [word, *(f"{name} skipped" for name in result.skipped)]
    if result.unverified:
        words.append("unverified")
    return ", ".join(words)
