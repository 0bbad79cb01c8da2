"""Measuring the gate itself: which check sees which fault, and does any raise a false alarm?"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from moecheck.auditor.report import Change
from moecheck.causes import Cause
from moecheck.checks.judging import judge
from moecheck.checks.protocol import Plan
from moecheck.compare.selftest import Outcome, judge_outcomes
from moecheck.compare.verdict import Verdict
from moecheck.config.recipe import Recipe
from moecheck.config.serving import ServingSettings
from moecheck.engines import open_engine
from moecheck.engines.auditing import Auditable, Injectable, Traceable
from moecheck.engines.protocol import Engine
from moecheck.errors import Crashed, NoVerdict, Stopped, UsageError, unknown_name
from moecheck.pipeline import runner
from moecheck.pipeline.planning import checks_on, plan_checks
from moecheck.pipeline.trail import Look, Trail, as_check
from moecheck.progress import say, track
from moecheck.store.snapshot import Snapshot
from moecheck.supervision.supervisor import IN_PROCESS, Send, Supervisor

CHECKS = ["audit", "replay", "golden"]


@dataclass
class Selftest:
    verdict: Verdict  # on the target as it is, with a failed check if the work stopped short
    outcomes: list[Outcome]

    @property
    def outcome(self) -> str:
        of_changes = judge_outcomes(self.outcomes)
        if self.verdict.outcome == "pass" or of_changes == "fail":
            return of_changes
        return self.verdict.outcome


def selftest(
    recipe: Recipe, names: Sequence[str], by_name: bool = False, supervisor: Supervisor = IN_PROCESS
) -> Selftest:
    """`names` are of faults, or 'harmless'; none means all. `by_name`: the recipe's checks were chosen with --only."""
    checks = recipe.checks if by_name else CHECKS
    recipe = recipe.model_copy(update={"checks": checks, "allow_garbled": True, "serving": ServingSettings()})
    if recipe.target.inject or set(recipe.checks) - {*CHECKS, "trace"}:
        raise UsageError(f"selftest injects its own faults, and runs only {', '.join(CHECKS)}, trace. Drop the flag.")
    trail = Trail(recipe)
    verdicts: list[Verdict] = []
    outcomes: list[Outcome] = []

    def receive(news: Look | Verdict | Outcome) -> None:
        if isinstance(news, Look):
            trail.note(news)
        elif isinstance(news, Verdict):
            verdicts.append(news)
        else:
            outcomes.append(news)

    try:
        supervisor.run(partial(_selftest, recipe, names, by_name), receive)
    except Stopped as stopped:
        if not verdicts:
            return Selftest(trail.salvage(stopped), [])
        verdicts[0].checks.append(as_check(stopped))
    except (UsageError, NoVerdict) as error:
        if judge_outcomes(outcomes) != "fail":
            raise
        verdicts[0].checks.append(as_check(Stopped(str(error))))
    return Selftest(verdicts[0], outcomes)


def choose_changes(engine: Engine, baseline: Snapshot | None, names: Sequence[str]) -> list[Change]:
    if not isinstance(engine, Injectable):
        raise UsageError("This engine cannot inject faults. Run selftest on transformers, vllm or sglang.")
    changes = engine.changes(*_rare_pair(engine, baseline))
    known = [change.kind if change.harmless else change.name.partition(":")[0] for change in changes]
    if unknown := sorted(set(names) - set(known)):
        raise unknown_name("fault", unknown[0], set(known))
    return [change for change, name in zip(changes, known, strict=True) if name in names or not names]


def _selftest(recipe: Recipe, names: Sequence[str], by_name: bool, send: Send) -> None:
    """Sends the verdict on the target as it is, and then each change's outcome."""
    with closing(open_engine(recipe.target)) as engine:
        if isinstance(engine, Auditable) and not isinstance(engine, Injectable):
            from moecheck.engines.changing import ChangingEngine  # it imports torch

            if by_name and recipe.checks != ["audit"]:
                raise UsageError("On this engine an injected fault reaches only the audit. Drop --only.")
            recipe, engine = recipe.model_copy(update={"checks": ["audit"]}), cast(Engine, ChangingEngine(engine))
        if "trace" in checks_on(recipe, engine) and isinstance(engine, Traceable):
            engine.add_tap()
        choose_changes(engine, None, names)  # a wrong name is refused before the long work
        plans = {name: plan for name, plan in plan_checks(recipe, engine, by_name).items() if _meets_faults(plan)}
        baseline, verdict = runner.record(recipe, engine, plans, send)
        verdict.require_evidence()
        if verdict.outcome != "pass":
            verdict.notes.append("The target does not pass as it is, so no fault was tried.")
            send(verdict)
            return
        send(verdict)
        changes = choose_changes(engine, baseline, names)
        for number, change in enumerate(track("selftest", changes), start=1):
            outcome = _try_change(recipe, engine, plans, baseline, change)
            say(f"[{number}/{len(changes)}] {change.name}: {outcome.result}")
            send(replace(outcome, was_named=bool(names)))


def _meets_faults(plan: Plan) -> bool:
    """No fault is injected into the files, and none waits for load."""
    return plan.header.kind not in ("scan", "serving") and not plan.header.repeats


def _try_change(
    recipe: Recipe, engine: Engine, plans: Mapping[str, Plan], baseline: Snapshot, change: Change
) -> Outcome:
    assert isinstance(engine, Injectable)
    if change.unsupported_reason:
        return Outcome(change, None)
    if change.audit_only:
        if "audit" not in plans:
            return Outcome(replace(change, unsupported_reason="on this engine it reaches only the audit"), None)
        plans = {"audit": plans["audit"]}
    with engine.changed(change):
        run = runner.measure(recipe, engine, plans, baseline)
        is_dormant = engine.fault_is_dormant()
    for measurement in run.measurements.values():
        if (stop := measurement.header.interruption) and stop.cause == Cause.CRASH:  # a rank's, which is no catch
            raise Crashed(stop.message, stop.layer, stop.tokens)
    return Outcome(change, judge(baseline, run), is_dormant)


def _rare_pair(engine: Engine, baseline: Snapshot | None) -> tuple[int, int]:
    """The middle MoE layer, and the expert there that the probes used least."""
    ran = engine.ran()
    if not ran.moe_layers:  # a server without its agent, which `changes` explains
        return 0, 0
    middle = len(ran.moe_layers) // 2
    replay = baseline.measurements.get("replay") if baseline else None
    routings = (
        [array[:, middle].ravel() for key, array in replay.arrays.items() if key.endswith("/routing")] if replay else []
    )
    uses = np.bincount(np.concatenate([np.zeros(0, int), *routings]), minlength=ran.experts or 1)
    return ran.moe_layers[middle], int(uses.argmin())
