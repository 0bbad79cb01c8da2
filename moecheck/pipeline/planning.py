"""Which checks a run has, in which order, each ready to measure."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from moecheck.checks import audit_after_load, corpus, scan
from moecheck.checks.audit import AuditPlan
from moecheck.checks.comparability import how_to_leave_out
from moecheck.checks.protocol import HasPrompts, Plan
from moecheck.checks.registry import find_check, in_running_order, kind_of
from moecheck.checks.replay import AFTER_LOAD, ReplayPlan
from moecheck.checks.tasks.names import require_known
from moecheck.config import loading
from moecheck.config.cells import with_cell
from moecheck.config.recipe import SEND_REQUESTS, Recipe, ScanSettings
from moecheck.config.server_flags import with_server_flags
from moecheck.config.target import Target
from moecheck.engines.auditing import HasAgent, Traceable
from moecheck.engines.protocol import Engine, Served, Speculating
from moecheck.engines.traffic import TakesTraffic
from moecheck.errors import AgentError, Unsupported, UsageError
from moecheck.reports.command import hide_variable
from moecheck.store.encoding import sharing_a_file
from moecheck.store.snapshot import CheckHeader, Interruption, Measurement


class UnrunPlan:
    """A check that is `skipped` by design, or that was due and is an `error`."""

    def __init__(self, kind: str, status: Literal["skipped", "error"], reason: str) -> None:
        interruption = Interruption(status=status, message=reason)
        self.header = CheckHeader(kind=kind, complete=True, interruption=interruption)

    def measure(self, into: Measurement) -> Iterator[None]:
        yield

    def measure_noise(self, measured: Measurement) -> None:
        """Nothing was measured."""


def recipe_from(source: str | Mapping[str, Any] | None, flags: Mapping[str, Any]) -> Recipe:
    """Flags override the recipe."""
    recipe = loading.parse_recipe(source) if isinstance(source, Mapping) else loading.load_recipe(source)
    for name in recipe.tasks:
        if kind_of(name) != "task":
            raise UsageError(
                f"'{name}' under `tasks` is a check of moecheck's own. Give a task of that name by its file."
            )
    recipe = _with_target_flags(recipe, flags)
    hide_variable(recipe.target.server.api_key_env)  # early, since a refusal is reported with its command too
    recipe = with_server_flags(recipe, flags)
    listed, recipe = recipe.checks, loading.with_checks(recipe, flags.get("only"))
    require_known(recipe.checks)
    tasks = [name for name in dict.fromkeys([*listed, *recipe.checks]) if kind_of(name) == "task"]
    recipe = loading.with_task_flags(recipe, tasks, flags.get("limit"), flags.get("data") or [])
    if original := flags.get("original"):
        recipe = recipe.model_copy(update={"scan": ScanSettings(original=original)})
    if requests := flags.get("requests"):
        recipe = loading.with_settings(recipe, "serving", {"requests": os.fspath(requests)})
    corpus.logged_requests(recipe)  # a bad file is refused before a server is started
    switches = {name: True for name in ("allow_garbled", "confirm_run_unsafe_code") if flags.get(name)}
    return recipe.model_copy(update=switches)


def _with_target_flags(recipe: Recipe, flags: Mapping[str, Any]) -> Recipe:
    given = {name: flags[name] for name in Target.model_fields if flags.get(name) not in (None, False)}
    if cell := flags.get("cell"):
        return with_cell(recipe, cell, given)
    return loading.with_target(recipe, given)


def checks_on(recipe: Recipe, engine: Engine) -> list[str]:
    checks = list(recipe.checks)
    if recipe.traces_by_default and isinstance(engine, Traceable):
        checks.append("trace")
    if recipe.has_default_checks and isinstance(engine, TakesTraffic):
        checks.append("serving")
    if recipe.serving.requests and not SEND_REQUESTS.intersection(checks):
        raise UsageError(
            "Logged requests are sent by `serving` and `trace`, and this run has neither. "
            "Name one of them among the checks, on a server's --engine, or leave the requests out."
        )
    return in_running_order(checks)


def plan_checks(recipe: Recipe, engine: Engine, by_name: bool = False) -> dict[str, Plan]:
    """Every input is read and checked here, before the weights are loaded.

    `by_name`: these checks and no others were asked for, so one that the engine cannot do is an error.
    """
    checks = checks_on(recipe, engine)
    if "trace" in checks and isinstance(engine, Traceable):
        engine.add_tap()
    if isinstance(engine, Served):
        engine.start()
    # First, since they take seconds and need no running server.
    tasks = {check: _plan(check, recipe, engine, by_name) for check in checks if kind_of(check) == "task"}
    for plan in tasks.values():
        if isinstance(plan, HasPrompts):
            plan.require_fit()
    if not by_name and isinstance(engine, Speculating) and engine.speculates:
        checks.append("speculation")
    # With the recipe's other tasks, so that --only does not change a name.
    names = check_names([*checks, *recipe.tasks])
    plans = {
        names[check]: tasks.get(check) or _plan(check, recipe, engine, by_name) for check in in_running_order(checks)
    }
    if "trace" not in recipe.checks and recipe.fail_on_skipped and _is_skipped(plans.get("trace")):
        del plans["trace"]  # the recipe never named it
    if "scan" not in plans and (not by_name or "audit" in plans or recipe.scan.original):
        plans |= unasked_scan(recipe, engine)
        plans = {name: plans[name] for name in in_running_order(list(plans))}
    kinds = {plan.header.kind for plan in plans.values() if not plan.header.interruption}
    if "audit" in kinds and "serving" in kinds:
        plans[audit_after_load.AFTER_LOAD] = AuditPlan(recipe, engine, after_load=True)
    if isinstance(engine, Served) and "replay" in kinds and kinds & {"serving", "task"}:
        plans[AFTER_LOAD] = ReplayPlan(recipe, engine, after_load=True)
    return plans


def unasked_scan(recipe: Recipe, engine: Engine, layers: Sequence[int] | None = None) -> dict[str, Plan]:
    """A server may run a checkpoint that the scan cannot read, which must not fail a recipe that never named it."""
    if not scan.is_due(recipe, engine):
        return {}
    try:
        return {"scan": scan.plan("scan", recipe, engine, layers)}
    except UsageError as error:
        if recipe.scan.original or not isinstance(engine, Served):
            raise
        return {} if recipe.fail_on_skipped else {"scan": UnrunPlan("scan", "skipped", str(error))}


def _plan(name: str, recipe: Recipe, engine: Engine, by_name: bool) -> Plan:
    kind = kind_of(name)
    try:
        return find_check(kind).plan(name, recipe, engine)
    except Unsupported as error:
        if by_name:
            raise UsageError(f"Cannot run {name}: {error}. Leave it out of --only.") from error
        if not _is_offered(kind, recipe, engine):
            return UnrunPlan(kind, "skipped", str(error))
        reason = str(error)
    except AgentError as error:
        if by_name:
            raise
        reason = str(error)
    return UnrunPlan(kind, "error", f"{reason.removesuffix('.')}. {how_to_leave_out(name)}")


def _is_skipped(plan: Plan | None) -> bool:
    return bool(plan and plan.header.interruption and plan.header.interruption.status == "skipped")


def _is_offered(kind: str, recipe: Recipe, engine: Engine) -> bool:
    """Whether the user can expect this check of this engine, so that it is no pass to go without it."""
    if kind == "trace" and kind not in recipe.checks:  # not every model and server has what it needs
        return False
    if kind in ("audit", "trace"):
        return isinstance(engine, HasAgent) and recipe.target.server.agent
    return kind == "scan"


def check_names(listed: Iterable[str]) -> dict[str, str]:
    """A task file's path differs from machine to machine, so it goes by as little of it as tells it from the others."""
    paths = {check: Path(check).absolute().parts for check in listed}
    names = {}
    for check, parts in paths.items():
        others = {other: its_parts for other, its_parts in paths.items() if other != check}
        for other, its_parts in others.items():
            if its_parts == parts:
                raise UsageError(f"{check} and {other} are one task, named twice. Keep one.")
        length = 1
        while any(its_parts[-length:] == parts[-length:] for its_parts in others.values()):
            length += 1
        names[check] = "/".join(parts[-length:])
    if clash := sharing_a_file(names.values()):
        raise UsageError(f"A snapshot would store {clash[0]} and {clash[1]} in one file. Rename one of them.")
    return names
