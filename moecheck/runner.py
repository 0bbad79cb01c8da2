"""Measures in chunks, judges between them, and stops early."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from moecheck.checks.comparability import require_comparable
from moecheck.checks.judging import judge, judge_check
from moecheck.checks.limits import is_too_noisy
from moecheck.checks.protocol import Plan
from moecheck.checks.ran import judge_what_ran
from moecheck.checks.registry import find_check, in_running_order, kind_of
from moecheck.checks.verdict import Finding, Verdict
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine
from moecheck.errors import KernelError, NoVerdict, UsageError, report_bug
from moecheck.store.environment import describe_environment
from moecheck.store.snapshot import Interruption, Manifest, Measurement, Snapshot

SKIPPED_AFTER_FAILURE = "skipped after a failure; --keep-going runs it"


def plan_checks(recipe: Recipe, engine: Engine) -> dict[str, Plan]:
    """Every input is read and checked here, before the weights are loaded."""
    names = in_running_order(recipe.checks)
    # A task may be given by its file's path, of which a snapshot keeps the name alone.
    return {Path(name).name: find_check(kind_of(name)).plan(name, recipe, engine) for name in names}


def measure(
    recipe: Recipe,
    engine: Engine,
    plans: Mapping[str, Plan],
    baseline: Snapshot | None,
    keep_going: bool = False,
    role: Literal["run", "baseline"] = "run",
) -> Snapshot:
    run = Snapshot(_manifest(recipe, engine, role))
    run.measurements = {name: Measurement(plan.header.model_copy(deep=True)) for name, plan in plans.items()}
    if baseline:
        require_comparable(baseline, run.manifest.ran, {name: plan.header for name, plan in plans.items()})
    failed, obstacle = False, None
    for name, plan in plans.items():
        header = run.measurements[name].header
        if obstacle:
            header.interruption = Interruption(status="error", message=f"not run, since {obstacle} gave no verdict")
        elif failed and header.kind == "task" and not keep_going:
            header.interruption = Interruption(status="skipped", message=SKIPPED_AFTER_FAILURE)
        else:
            _measure_check(name, plan, baseline, run, keep_going)
            run.manifest.ran = engine.ran()
            status = judge_check(name, baseline, run).status
            what_ran = judge_what_ran(run.manifest.requested, run.manifest.ran, not header.interruption)
            failed |= "fail" in (status, what_ran.status)
            obstacle = name if status == "error" else None
    return run


def record(recipe: Recipe, engine: Engine, plans: Mapping[str, Plan]) -> tuple[Snapshot, Verdict]:
    """Measure a baseline with its noise. It is fit to be stored only if the verdict is a pass."""
    snapshot = measure(recipe, engine, plans, None, role="baseline")
    verdict = judge(None, snapshot)
    if verdict.outcome != "pass":
        return snapshot, verdict
    for (name, plan), result in zip(plans.items(), verdict.checks, strict=True):
        plan.measure_noise(snapshot.measurements[name])
        noise = snapshot.measurements[name].header.noise
        if is_too_noisy(noise, snapshot.manifest.ran["dtype"]):
            message = f"Repeated with {noise['how']}, the mean KL is {noise['mean_kl']:.2g}: too much to be noise."
            result.findings.append(Finding(message, "backends disagree"))
    return snapshot, verdict


def _measure_check(name: str, plan: Plan, baseline: Snapshot | None, run: Snapshot, keep_going: bool) -> None:
    measurement = run.measurements[name]
    try:
        for _ in plan.measure(measurement):
            if not (keep_going or measurement.header.complete) and judge_check(name, baseline, run).findings:
                break
    except KernelError as error:
        message = f"In layer {error.layer}, on {error.tokens} tokens, the backend {error}."
        measurement.header.interruption = Interruption(
            status="fail", message=message, layer=error.layer, tokens=error.tokens
        )
    except UsageError:
        raise
    except Exception as error:
        # A failure that was already found, by this check or an earlier one, outranks the lack of a verdict.
        if not (measurement.records and judge_check(name, baseline, run).findings):
            message = str(error) if isinstance(error, NoVerdict) else report_bug(error)
            measurement.header.interruption = Interruption(status="error", message=message)


def _manifest(recipe: Recipe, engine: Engine, role: Literal["run", "baseline"]) -> Manifest:
    return Manifest(
        role=role,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        recipe=recipe.name,
        requested=recipe.target.portable(),
        ran=engine.ran(),
        environment=describe_environment(),
        **recipe.model_dump(include={"false_alarm_budget", "allow_garbled", "fail_on_skipped", "fail_on_unverified"}),
    )
