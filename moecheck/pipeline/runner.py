"""Measures in chunks, judges between them, and stops early."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from moecheck.causes import Cause
from moecheck.checks.audit import with_tf32_as_found
from moecheck.checks.judging import judge, judge_check, require_fit_to_judge
from moecheck.checks.protocol import Plan
from moecheck.checks.ran import judge_what_ran
from moecheck.compare.limits import describe_response, excess_noise
from moecheck.compare.precision import arithmetic
from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine
from moecheck.errors import Crashed, KernelError, NonFiniteReply, NoVerdict, UsageError, report_bug
from moecheck.pipeline.trail import Look, crash_interruption
from moecheck.store.environment import describe_environment
from moecheck.store.snapshot import Interruption, Manifest, Measurement, Snapshot
from moecheck.supervision.supervisor import Send, ignore

NAME_EVERY_LAYER = ("audit", "trace")  # and so go on after a failure
SKIPPED_AFTER_FAILURE = "skipped after a failure; `moecheck run --keep-going` runs it"


@dataclass
class Runner:
    """Fills `run`, which can be stored at any look."""

    engine: Engine
    run: Snapshot
    baseline: Snapshot | None = None
    reference: Snapshot | None = None
    keep_going: bool = False
    at_look: Callable[[], None] = lambda: None
    send: Send = ignore  # to the supervisor, which judges what it was sent if this process dies

    def measure(self, plans: Mapping[str, Plan]) -> None:
        run = self.run
        require_fit_to_judge(self.baseline, run, self.reference)
        self.send(Look(run.manifest, run.measurements))
        failed = judge_what_ran(run.manifest, finished=False).status == "fail"
        cut_short = None  # the check after which the engine can do no more
        for name, plan in plans.items():
            header = run.measurements[name].header
            if header.interruption:
                continue
            if cut_short:
                header.interruption = Interruption(
                    status="error", message=f"not run, since {cut_short} gave no verdict"
                )
            elif failed and (header.kind == "task" or header.repeats) and not self.keep_going:
                header.interruption = Interruption(status="skipped", message=SKIPPED_AFTER_FAILURE)
            else:
                self._measure_check(name, plan, failed)
                status = self._judge(name).status
                failed |= "fail" in (status, judge_what_ran(run.manifest, not header.interruption).status)
                has_crashed = header.interruption and header.interruption.cause == Cause.CRASH
                if has_crashed or (status == "error" and not header.complete):
                    cut_short = name
            self.send(Look(run.manifest, {name: run.measurements[name]}))

    def _measure_check(self, name: str, plan: Plan, failed: bool) -> None:
        measurement = self.run.measurements[name]
        header = measurement.header
        with self._noting_errors(name, failed):
            self.send(Look(self.run.manifest, {}, name))
            for _ in plan.measure(measurement):
                self.at_look()
                self.send(Look(self.run.manifest, {name: measurement}))
                goes_on = self.keep_going or header.kind in NAME_EVERY_LAYER
                if not (goes_on or header.complete) and self._judge(name).findings:
                    break
        with self._noting_errors(name, failed):
            self.run.manifest.ran = with_tf32_as_found(self.engine.ran(), self.run.measurements.get("audit"))

    @contextmanager
    def _noting_errors(self, name: str, failed: bool) -> Iterator[None]:
        """A failure that was found already, by this check or an earlier one, outranks any error that follows it."""
        header = self.run.measurements[name].header
        interruption = None
        try:
            yield
        except KernelError as error:
            message = f"In layer {error.layer}, on {error.tokens} tokens, the backend {error}."
            place = {"layer": error.layer, "tokens": error.tokens}
            cause = Cause.CRASH if error.is_crash else Cause.KERNEL_RAISES
            interruption = Interruption(status="fail", message=message, cause=cause, **place)
        except Crashed as crash:  # of a rank
            interruption = crash_interruption(crash)
        except NonFiniteReply as error:
            interruption = Interruption(status="fail", message=str(error), cause=Cause.NON_FINITE)
        except Exception as error:
            if isinstance(error, UsageError) and not (failed or self._has_failed(name)):
                raise
            message = str(error) if isinstance(error, NoVerdict | UsageError) else report_bug(error)
            interruption = Interruption(status="error", message=message)
        if interruption and not header.interruption:
            header.complete, header.interruption = False, interruption

    def _has_failed(self, name: str) -> bool:
        measurement = self.run.measurements[name]
        return bool((measurement.records or measurement.header.interruption) and self._judge(name).findings)

    def _judge(self, name: str) -> CheckResult:
        return judge_check(name, self.baseline, self.run, self.reference)


def start_snapshot(
    recipe: Recipe, engine: Engine, plans: Mapping[str, Plan], role: Literal["run", "baseline"] = "run"
) -> Snapshot:
    manifest = Manifest(
        role=role,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        recipe=recipe.name,
        requested=recipe.target.portable(),
        ran=engine.ran(),
        environment=describe_environment(),
        **recipe.model_dump(include={"false_alarm_budget", "allow_garbled", "fail_on_skipped", "fail_on_unverified"}),
    )
    return Snapshot(manifest, {name: Measurement(plan.header.model_copy(deep=True)) for name, plan in plans.items()})


def measure(
    recipe: Recipe, engine: Engine, plans: Mapping[str, Plan], baseline: Snapshot | None, send: Send = ignore
) -> Snapshot:
    run = start_snapshot(recipe, engine, plans)
    Runner(engine, run, baseline, send=send).measure(plans)
    return run


def record(recipe: Recipe, engine: Engine, plans: Mapping[str, Plan], send: Send = ignore) -> tuple[Snapshot, Verdict]:
    """Measure a baseline with its noise. It is fit to be stored only if the verdict is a pass."""
    snapshot = start_snapshot(recipe, engine, plans, role="baseline")
    Runner(engine, snapshot, send=send).measure(plans)
    verdict = judge(None, snapshot)
    if verdict.outcome != "pass":
        return snapshot, verdict
    for (name, plan), result in zip(plans.items(), verdict.checks, strict=True):
        plan.measure_noise(snapshot.measurements[name])
        noise = snapshot.measurements[name].header.noise
        dtype = arithmetic(snapshot.manifest.ran)
        if excess := excess_noise(noise, dtype):
            message = f"Repeated with {noise['how']}, {excess}."
            result.findings.append(Finding(message, Cause.BACKENDS_DISAGREE))
        elif name == "replay" and noise:
            result.notes.append(describe_response(noise, dtype))
    return snapshot, verdict
