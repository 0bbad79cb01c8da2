"""Whether a cell's latest result is still tonight's."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median_low

from moecheck.store.history import Result

# So that running a few cells again later in the day hides no other.
SAME_NIGHT = timedelta(hours=20)
LATE = 1.5  # times a job's usual gap between nights
GAPS_COUNTED = 7


class Schedule:
    def __init__(self, results: Sequence[Result]) -> None:
        self.now = results[-1].started
        self._nights: dict[str, dict[str, Result]] = {}
        for result in results:
            self._nights.setdefault(result.job, {}).setdefault(result.night, result)

    def nights(self, job: str) -> list[Result]:
        """One result of each, oldest first."""
        return list(self._nights[job].values())

    def behind_its_job(self, result: Result) -> timedelta:
        return self.nights(result.job)[-1].started - result.started

    def overdue_at(self, job: str) -> datetime:
        """Jobs differ in their hour, and some are weekly."""
        starts = [night.started for night in self.nights(job)]
        gaps = [later - earlier for earlier, later in pairwise(starts) if later - earlier >= SAME_NIGHT]
        return starts[-1] + LATE * median_low(gaps[-GAPS_COUNTED:] or [timedelta(days=1)])

    def absence(self, latest: Result) -> str:
        """Empty if `latest` counts for tonight."""
        if self.behind_its_job(latest) >= SAME_NIGHT:
            return f"Job '{latest.job}' has left it out since night {latest.night}."
        if self.now > self.overdue_at(latest.job):
            last = self.nights(latest.job)[-1]
            days = round((self.now - last.started) / timedelta(days=1))
            return (
                f"Job '{latest.job}' last ran on night {last.night}, {days} days before the latest night. "
                "Start it again, or move its folder out of the history."
            )
        return ""

    def timeline(self, results: Sequence[Result]) -> list[Result]:
        """A cell's results, and a pending one for each night on which its job went without it."""
        filled, own = [], {result.night: result for result in results}
        for night in self.nights(results[0].job):
            if night.night in own:
                filled.append(own[night.night])
            elif filled and night.started - filled[-1].started >= SAME_NIGHT:
                filled.append(Result(job=night.job, night=night.night, started=night.started, cell=results[0].cell))
        return filled
