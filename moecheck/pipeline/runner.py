"""Measures in chunks, judges between them, and stops early."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from moecheck.checks.judging import judge, judge_check, require_fit_to_judge
from moecheck.checks.protocol import Plan
from moecheck.checks.ran import judge_what_ran
from moecheck.compare.limits import is_too_noisy
from moecheck.compare.precision import arithmetic
from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine
from moecheck.errors import KernelError, NonFiniteReply, NoVerdict, UsageError, report_bug
from moecheck.store.environment import describe_environment
from moecheck.store.snapshot import Interruption, Manifest, Measurement, Snapshot

SKIPPED_AFTER_FAILURE = "skipped after a failure; --keep-going runs it"


@dataclass
class Runner:
    """Fills `run`, which can be stored at any look."""

    engine: Engine
    run: Snapshot
    baseline: Snapshot | None = None
    reference: Snapshot | None = None
    keep_going: bool = False
    at_look: Callable[[], None] = lambda: None

    def measure(self, plans: Mapping[str, Plan]) -> None:
        run = self.run
        require_fit_to_judge(self.baseline, run, self.reference)
        failed, obstacle = judge_what_ran(run.manifest, finished=False).status == "fail", None
        for name, plan in plans.items():
            header = run.measurements[name].header
            if header.interruption:
                continue
            if obstacle:
                header.interruption = Interruption(status="error", message=f"not run, since {obstacle} gave no verdict")
            elif failed and (header.kind == "task" or header.repeats) and not self.keep_going:
                header.interruption = Interruption(status="skipped", message=SKIPPED_AFTER_FAILURE)
            else:
                self._measure_check(name, plan)
                run.manifest.ran = self.engine.ran()
                status = self._judge(name).status
                failed |= "fail" in (status, judge_what_ran(run.manifest, not header.interruption).status)
                obstacle = name if status == "error" else None

    def _measure_check(self, name: str, plan: Plan) -> None:
        measurement = self.run.measurements[name]
        header = measurement.header
        try:
            for _ in plan.measure(measurement):
                self.at_look()
                if not (self.keep_going or header.complete) and self._judge(name).findings:
                    break
        except KernelError as error:
            message = f"In layer {error.layer}, on {error.tokens} tokens, the backend {error}."
            place = {"layer": error.layer, "tokens": error.tokens}
            header.interruption = Interruption(status="fail", message=message, cause="kernel raises", **place)
        except NonFiniteReply as error:
            header.interruption = Interruption(status="fail", message=str(error), cause="non-finite")
        except UsageError:
            raise
        except Exception as error:
            # A failure that was already found, by this check or an earlier one, outranks the lack of a verdict.
            if not self._has_failed(name):
                message = str(error) if isinstance(error, NoVerdict) else report_bug(error)
                header.interruption = Interruption(status="error", message=message)

    def _has_failed(self, name: str) -> bool:
        return bool(self.run.measurements[name].records and self._judge(name).findings)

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


def measure(recipe: Recipe, engine: Engine, plans: Mapping[str, Plan], baseline: Snapshot | None) -> Snapshot:
    run = start_snapshot(recipe, engine, plans)
    Runner(engine, run, baseline).measure(plans)
    return run


def record(recipe: Recipe, engine: Engine, plans: Mapping[str, Plan]) -> tuple[Snapshot, Verdict]:
    """Measure a baseline with its noise. It is fit to be stored only if the verdict is a pass."""
    snapshot = start_snapshot(recipe, engine, plans, role="baseline")
    Runner(engine, snapshot).measure(plans)
    verdict = judge(None, snapshot)
    if verdict.outcome != "pass":
        return snapshot, verdict
    for (name, plan), result in zip(plans.items(), verdict.checks, strict=True):
        plan.measure_noise(snapshot.measurements[name])
        noise = snapshot.measurements[name].header.noise
        if is_too_noisy(noise, arithmetic(snapshot.manifest.ran)):
            message = f"Repeated with {noise['how']}, the mean KL is {noise['mean_kl']:.2g}: too much to be noise."
            result.findings.append(Finding(message, "backends disagree"))
    return snapshot, verdict
