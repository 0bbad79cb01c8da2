"""What the supervising process is told of a run as it goes, and the verdict that it gives if the run stops short."""

from dataclasses import dataclass, field
from pathlib import Path

from moecheck.causes import Cause
from moecheck.checks.judging import judge
from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.config.recipe import Recipe
from moecheck.engines.server.crashes import ServerCrashed
from moecheck.engines.server.log import LOG_FILE
from moecheck.errors import Crashed, Killed, Stopped, TimedOut
from moecheck.store.snapshot import Interruption, Manifest, Measurement, Snapshot

STOPPED = "stopped"  # among the metrics of a check that was cut short: how


@dataclass(frozen=True)
class Look:
    manifest: Manifest
    measurements: dict[str, Measurement]  # those that have changed
    check: str | None = None  # that is being measured
    attachments: dict[str, bytes] = field(default_factory=dict)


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
        self.run.attachments |= news.attachments
        self._check = news.check or self._check

    def salvage(self, stopped: Stopped) -> Verdict:
        """Never a pass. It marks `run` as well, which is then no pass for `diff` or `accept` either."""
        if isinstance(stopped, ServerCrashed):
            self.run.attachments[LOG_FILE] = stopped.log.encode()
        if not self._check:
            return Verdict(self.run.manifest.requested, self.run.manifest.ran, [as_check(stopped)])
        self.run.manifest.ran = self.run.manifest.ran.without_calls()  # the count is from before this check
        self._mark_unmeasured()
        verdict = self._judge()
        found = self._result(verdict).findings
        if found and not isinstance(stopped, Crashed):  # a failure outranks the lack of a verdict
            verdict.notes.append(str(stopped))
        else:
            header = self.run.measurements[self._check].header
            header.complete, header.interruption = False, _interruption(stopped)
            verdict = self._judge()
            # After the interruption's own finding come those from before it, when the check may have been complete.
            self._result(verdict).findings[1:] = found
        self._result(verdict).metrics[STOPPED] = _how(stopped)
        return verdict

    def _result(self, verdict: Verdict) -> CheckResult:
        return next(check for check in verdict.checks if check.name == self._check)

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
        return CheckResult("process", str(stopped), {STOPPED: _how(stopped)}, otherwise="error")
    finding = Finding(str(stopped), Cause.CRASH)
    if stopped.layer is not None:
        finding.layers = [stopped.layer]
    if stopped.tokens is not None:
        finding.token_counts = [stopped.tokens]
    return CheckResult("process", "the backend failed", {STOPPED: _how(stopped)}, [finding])


def crash_interruption(crash: Crashed) -> Interruption:
    return Interruption(status="fail", message=str(crash), cause=Cause.CRASH, layer=crash.layer, tokens=crash.tokens)


def _how(stopped: Stopped) -> str:
    if isinstance(stopped, Crashed):
        return "crashed"
    return {TimedOut: "timed out", Killed: "killed"}.get(type(stopped), "gave up")


def _interruption(stopped: Stopped) -> Interruption:
    if isinstance(stopped, Crashed):
        return crash_interruption(stopped)
    return Interruption(status="error", message=str(stopped))
