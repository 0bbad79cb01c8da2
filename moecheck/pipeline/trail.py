"""What the supervising process is told of a run as it goes, and the verdict that it gives if the run stops short."""

from dataclasses import dataclass
from pathlib import Path

from moecheck.checks.judging import judge
from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.config.recipe import Recipe
from moecheck.errors import Crashed, Stopped
from moecheck.store.snapshot import Interruption, Manifest, Measurement, Snapshot

CRASH = "crash"  # a finding's cause


@dataclass(frozen=True)
class Look:
    manifest: Manifest
    measurements: dict[str, Measurement]  # those that have changed
    check: str | None = None  # that is being measured


@dataclass(frozen=True)
class Baseline:
    folder: Path
    snapshot: Snapshot


class Trail:
    def __init__(self, recipe: Recipe, reference: Snapshot | None = None) -> None:
        self.run = Snapshot(Manifest(recipe=recipe.name, requested=recipe.target.portable()))
        self.baseline: Baseline | None = None
        self._reference = reference
        self._check: str | None = None

    def note(self, news: Look | Baseline) -> None:
        if isinstance(news, Baseline):
            self.baseline = news
            return
        self.run.manifest = news.manifest
        self.run.measurements |= news.measurements
        self._check = news.check or self._check

    def salvage(self, stopped: Stopped) -> Verdict:
        """Never a pass. It marks `run` as well, which is then no pass for `diff` or `accept` either."""
        if not self._check:
            return Verdict(self.run.manifest.requested, self.run.manifest.ran, [as_check(stopped)])
        found = next(check for check in self._judge().checks if check.name == self._check).findings
        self._mark_unmeasured()
        if found and not isinstance(stopped, Crashed):  # a failure outranks the lack of a verdict
            verdict = self._judge()
            verdict.notes.append(str(stopped))
            return verdict
        header = self.run.measurements[self._check].header
        header.complete, header.interruption = False, _interruption(stopped)
        verdict = self._judge()
        next(check for check in verdict.checks if check.name == self._check).findings += found
        return verdict

    def _mark_unmeasured(self) -> None:
        names = list(self.run.measurements)
        for name in names[names.index(self._check or "") + 1 :]:
            header = self.run.measurements[name].header
            if not header.interruption:
                header.interruption = Interruption(
                    status="error", message=f"not run, since {self._check} was cut short"
                )

    def _judge(self) -> Verdict:
        return judge(self.baseline.snapshot if self.baseline else None, self.run, self._reference)


def as_check(stopped: Stopped) -> CheckResult:
    """For a process that stopped outside any check."""
    if not isinstance(stopped, Crashed):
        return CheckResult("process", str(stopped), otherwise="error")
    finding = Finding(str(stopped), CRASH)
    if stopped.layer is not None:
        finding.layers = [stopped.layer]
    if stopped.tokens is not None:
        finding.token_counts = [stopped.tokens]
    return CheckResult("process", "the backend failed", findings=[finding])


def crash_interruption(crash: Crashed) -> Interruption:
    return Interruption(status="fail", message=str(crash), cause=CRASH, layer=crash.layer, tokens=crash.tokens)


def _interruption(stopped: Stopped) -> Interruption:
    if isinstance(stopped, Crashed):
        return crash_interruption(stopped)
    return Interruption(status="error", message=str(stopped))
