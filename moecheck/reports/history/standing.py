"""Where one cell stands after its latest night."""

from dataclasses import dataclass
from functools import cached_property

from moecheck.reports.wording import COMMIT_SHOWN, STATUS_WORDS
from moecheck.store.history import Result

NEWLY_BROKEN, STILL_BROKEN, FIXED = "newly broken", "still broken", "fixed"
NOT_RUN, PASSING, UNAVAILABLE = "not run", "passing", "unavailable, as expected"
STATES = (NEWLY_BROKEN, STILL_BROKEN, NOT_RUN, FIXED, PASSING, UNAVAILABLE)


@dataclass
class Standing:
    results: list[Result]  # oldest first
    label: str
    drift: list[str]

    @property
    def latest(self) -> Result:
        return self.results[-1]

    @property
    def word(self) -> str:
        return word_for(self.latest)

    @cached_property
    def state(self) -> str:
        if self.latest.is_broken:
            return NEWLY_BROKEN if self.first_bad is self.latest else STILL_BROKEN
        if self.latest.status == "pass":
            return FIXED if self.first_bad else PASSING
        return NOT_RUN if self.latest.status == "pending" else UNAVAILABLE

    @cached_property
    def last_good(self) -> Result | None:
        """Before the latest night."""
        return next((result for result in reversed(self.results[:-1]) if result.status == "pass"), None)

    @cached_property
    def bad_nights(self) -> list[Result]:
        good = self.last_good
        return [result for result in self.results if result.is_broken and (not good or result.started > good.started)]

    @cached_property
    def first_bad(self) -> Result | None:
        """A night with no verdict does not show that the code was broken by then, so a failure counts before it."""
        failures = [result for result in self.bad_nights if result.status == "fail"]
        return next(iter(failures or self.bad_nights), None)

    def story(self) -> list[tuple[str, str]]:
        """When it broke or was mended, and what changed between those nights."""
        if self.state in (PASSING, UNAVAILABLE) or not self.first_bad:
            return []
        if self.state == FIXED:
            bad = self.bad_nights[-1]
            span = " to ".join(dict.fromkeys([self.first_bad.night, bad.night]))
            return [("was broken", f"{span} ({bad.kind})"), *_changes(bad, self.latest)]
        story = [("first bad night", self.first_bad.night)]
        if not self.last_good:
            return [*story, ("last good night", "none in this history")]
        return [*story, ("last good night", self.last_good.night), *_changes(self.last_good, self.first_bad)]


def word_for(result: Result) -> str:
    word = "unavailable" if result.status == "skipped" else result.kind or STATUS_WORDS[result.status]
    words = [word, *(f"{name} skipped" for name in result.skipped)]
    if result.unverified:
        words.append("unverified")
    return ", ".join(words)


def _changes(before: Result, after: Result) -> list[tuple[str, str]]:
    old, new = before.versions, after.versions
    # A cell that measured nothing did not get to tell its model, device or baseline.
    names = old.keys() | new.keys() if before.figures and after.figures else old.keys() & new.keys()
    changed = [
        f"{name} {old.get(name, 'none')} → {new.get(name, 'none')}"
        for name in sorted(names)
        if old.get(name) != new.get(name)
    ]
    return [*_commits(before.commit, after.commit), ("versions changed", "; ".join(changed) or "none")]


def _commits(before: str | None, after: str | None) -> list[tuple[str, str]]:
    if not (before and after):
        return []
    short = before[:COMMIT_SHOWN], after[:COMMIT_SHOWN]
    return [("commits", f"none: both nights ran {short[0]}" if before == after else "..".join(short))]
