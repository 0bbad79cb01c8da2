"""One run from start to end: find the baseline, measure and judge under supervision, and store it with its reports."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from moecheck.checks.audit import AuditPlan
from moecheck.checks.judging import judge
from moecheck.checks.protocol import Plan, follow_baseline
from moecheck.checks.registry import NEED_NO_BASELINE, kind_of, read_snapshot
from moecheck.checks.trace import TracePlan
from moecheck.compare.verdict import Verdict
from moecheck.config.recipe import Recipe
from moecheck.config.target import SeededTarget
from moecheck.engines import open_engine
from moecheck.engines.auditing import Auditable, Injectable, Seedable, Traceable
from moecheck.engines.protocol import Engine, Served
from moecheck.errors import NoVerdict, Stopped, Unsupported, UsageError
from moecheck.pipeline import resuming, runner
from moecheck.pipeline.baselines import find_baseline
from moecheck.pipeline.fingerprint import has_user_kernel
from moecheck.pipeline.planning import checks_on, plan_checks, unasked_scan
from moecheck.pipeline.resuming import FINGERPRINT
from moecheck.pipeline.trail import Baseline, Look, Trail
from moecheck.progress import say
from moecheck.reports.files import REPORTS, report_files
from moecheck.store import folder, places
from moecheck.store.loaded_code import LOADED_CODE, LoadedCode, encode_checksums
from moecheck.store.snapshot import Manifest, Snapshot
from moecheck.supervision.supervisor import IN_PROCESS, Send, Supervisor

Judged = tuple[Snapshot, Verdict]


@dataclass(frozen=True)
class _Run:
    """What the supervised process is given."""

    recipe: Recipe
    out: Path
    baseline: Baseline | None
    looks_for_baseline: bool
    reference: Snapshot | None
    earlier: Snapshot | None  # to resume from
    is_resumable: bool
    keep_going: bool
    by_name: bool


def run(
    recipe: Recipe,
    *,
    baseline: Path | None = None,
    reference: Path | None = None,
    out: Path | None = None,
    no_baseline: bool = False,
    keep_going: bool = False,
    resume: bool = False,
    by_name: bool = False,
    in_a_night: bool = False,
    supervisor: Supervisor = IN_PROCESS,
) -> Verdict:
    out = out or (resuming.latest_unfinished(recipe) if resume else places.new_run_folder())
    remove_reports(out, baseline, reference)
    if baseline and no_baseline:
        raise UsageError("--baseline and --no-baseline contradict each other. Drop one.")
    if _is_among(out, baseline, reference):
        raise UsageError("--out names the folder of the baseline or the reference, which no run changes. Name another.")
    _check_out(out)
    job = _Run(
        recipe=recipe,
        out=out,
        baseline=Baseline(baseline, read_snapshot(baseline)) if baseline else None,
        looks_for_baseline=not (baseline or no_baseline or set(recipe.checks) <= NEED_NO_BASELINE),
        reference=read_snapshot(reference) if reference else None,
        earlier=resuming.read_earlier(out) if resume else None,
        is_resumable=resume or in_a_night or any(kind_of(name) == "task" for name in recipe.checks),
        keep_going=keep_going,
        by_name=by_name,
    )
    trail = Trail(recipe, job.reference)

    def keep(snapshot: Snapshot, verdict: Verdict) -> None:
        verdict.baseline = places.shown(trail.baseline.folder) if trail.baseline else None
        verdict.reference = str(reference) if reference else None
        stored = trail.baseline.snapshot if trail.baseline else None
        store(resuming.with_kept_items(snapshot, job.earlier), verdict, stored, job.out)

    _, verdict = supervised(partial(_run, job), trail, supervisor, keep)
    return verdict


def inspect(
    check: Literal["audit", "trace"],
    recipe: Recipe,
    layers: Sequence[int] | None,
    out: Path | None,
    supervisor: Supervisor = IN_PROCESS,
    runs: Path = places.RUNS,
) -> Verdict:
    """One check that needs no baseline.

    It is stored in `out`, or else under `runs` if there is a failing call or a server's log to keep.
    """
    recipe = recipe.model_copy(update={"checks": [check]})
    destination = out or places.new_run_folder(runs)
    remove_reports(destination)
    _check_out(destination)
    snapshot, verdict = supervised(partial(_inspect, check, recipe, layers, destination), Trail(recipe), supervisor)
    has_failing_call = any(measurement.attachments for measurement in snapshot.measurements.values())
    if out or has_failing_call or (snapshot.attachments and verdict.outcome != "pass"):
        store(snapshot, verdict, None, destination)
    return verdict


def supervised(
    work: Callable[[Send], Judged],
    trail: Trail,
    supervisor: Supervisor,
    keep: Callable[[Snapshot, Verdict], None] | None = None,
) -> Judged:
    snapshot, verdict = measured(work, trail, supervisor)
    if keep:  # first: a run that could not fail may still be one side of a `diff`
        keep(snapshot, verdict)
    verdict.require_evidence()
    return snapshot, verdict


def measured(work: Callable[[Send], Judged], trail: Trail, supervisor: Supervisor) -> Judged:
    """Every run, audit and recording comes through here: from the command line, from Python and from a night."""
    try:
        return supervisor.run(work, trail.note)
    except Stopped as stopped:
        return trail.run, trail.salvage(stopped)


def remove_reports(out: Path | None, *inputs: Path | None) -> None:
    """The first thing that a command does, so that no way out leaves an earlier run's PASS there."""
    if out and not _is_among(out, *inputs):
        with suppress(NoVerdict):  # `_check_out` tells
            folder.remove_attachments(out, REPORTS)


def store(snapshot: Snapshot, verdict: Verdict, baseline: Snapshot | None, out: Path) -> None:
    verdict.snapshot = str(out)
    attachments = snapshot.attachments | report_files(verdict, snapshot, baseline)
    try:
        folder.write_snapshot(replace(snapshot, attachments=attachments), out)
    except NoVerdict as error:
        if verdict.outcome != "fail":
            raise
        verdict.snapshot = None
        verdict.notes.append(f"The run was not stored. {error}")


def require_triggered(recipe: Recipe, engine: Engine, verdict: Verdict) -> None:
    """A pass with a fault that never came into play would look like a miss, and prove nothing."""
    if verdict.outcome == "error" or not (isinstance(engine, Injectable) and engine.fault_is_dormant()):
        return
    message = f"The injected fault '{recipe.target.inject}' never triggered"
    if verdict.outcome == "pass":
        raise UsageError(f"{message}, so nothing was tested. Widen its options, or run checks that reach it.")
    verdict.notes.append(f"{message}, so it is not the cause of this failure.")


@contextmanager
def opened(recipe: Recipe, out: Path | None = None) -> Iterator[Engine]:
    """If a server fails before there is a run to store, its log is kept in `out`, or in a new run's folder."""
    with closing(open_engine(recipe.target)) as engine:
        try:
            yield engine
        except NoVerdict as error:
            engine.close()
            if kept := keep_logs(recipe, engine, out):
                raise NoVerdict(f"{error}\n{kept}") from error
            raise


def keep_logs(recipe: Recipe, engine: Engine, out: Path | None = None) -> str | None:
    """Returns a sentence that says where."""
    if not (logs := _logs(engine)):
        return None
    out = out or places.new_run_folder()
    manifest = Manifest(recipe=recipe.name, requested=recipe.target.portable())
    try:
        folder.write_snapshot(Snapshot(manifest, attachments=logs), out)
    except NoVerdict as error:
        return f"The server's log was not kept. {error}"
    return f"The server's log is in {out}."


def dry_run(recipe: Recipe, supervisor: Supervisor = IN_PROCESS) -> str:
    """Supervised too, since it imports the kernel."""
    return supervisor.run(partial(_commands, recipe))


def _run(job: _Run, send: Send) -> Judged:
    recipe, baseline, loaded = job.recipe, job.baseline, LoadedCode()
    with opened(recipe, None if job.earlier else job.out) as engine:
        plans = plan_checks(recipe, engine, job.by_name)
        if job.looks_for_baseline:
            found = find_baseline(recipe.name, engine.ran())
            baseline = Baseline(found, read_snapshot(found))
        if baseline:
            send(baseline)
            follow_baseline(plans, baseline.snapshot)
        stored = baseline.snapshot if baseline else None
        snapshot = runner.start_snapshot(recipe, engine, plans)
        if job.is_resumable:
            snapshot.manifest.environment[FINGERPRINT] = resuming.conditions(recipe.target, snapshot.manifest.ran)
        if job.earlier:
            resuming.carry_over(job.earlier, snapshot)
            loaded.checksums = resuming.loaded_code_of(job.earlier)
        with _saving(job, snapshot, engine, loaded, send) as at_look:
            runner.Runner(engine, snapshot, stored, job.reference, job.keep_going, at_look, send).measure(plans)
        verdict = judge(stored, snapshot, job.reference)
        require_triggered(recipe, engine, verdict)
    snapshot.attachments |= _logs(engine)
    return snapshot, verdict


def _inspect(check: str, recipe: Recipe, layers: Sequence[int] | None, out: Path, send: Send) -> Judged:
    with opened(recipe, out) as engine:
        try:
            plans = (_plan_audit if check == "audit" else _plan_trace)(recipe, engine, layers)
        except Unsupported as error:
            if not isinstance(engine, Served):
                raise
            raise UsageError(f"Cannot run the {check}: {str(error).removesuffix('.')}.") from error
        snapshot = runner.measure(recipe, engine, plans, None, send)
        verdict = judge(None, snapshot)
        require_triggered(recipe, engine, verdict)
    snapshot.attachments |= _logs(engine)
    return snapshot, verdict


def _plan_audit(recipe: Recipe, engine: Engine, layers: Sequence[int] | None) -> dict[str, Plan]:
    if not isinstance(engine, Auditable):
        raise UsageError(f"The audit cannot reach inside {recipe.target.engine}. Use transformers, vllm or sglang.")
    if isinstance(recipe.target, SeededTarget):
        return {"audit": AuditPlan(recipe, engine, layers or _first_layer(engine))}
    return {"audit": AuditPlan(recipe, engine, layers), **unasked_scan(recipe, engine, layers)}


def _plan_trace(recipe: Recipe, engine: Engine, layers: Sequence[int] | None) -> dict[str, Plan]:
    if not isinstance(engine, Traceable):
        raise UsageError(f"The steps of {recipe.target.engine} cannot be traced. Give --engine vllm or sglang.")
    engine.add_tap()
    if isinstance(recipe.target, SeededTarget):
        layers = layers or _first_layer(engine)
    return {"trace": TracePlan(recipe, engine, layers)}


def _first_layer(engine: Engine) -> list[int]:
    return [engine.layer_to_seed()] if isinstance(engine, Seedable) else engine.ran().moe_layers[:1]


def _commands(recipe: Recipe, _: Send) -> str:
    with closing(open_engine(recipe.target)) as engine:
        commands = engine.dry_run() if isinstance(engine, Served) else "# the model runs in moecheck's own process"
        return f"{commands}\n# checks: {', '.join(checks_on(recipe, engine))}"


def _check_out(out: Path) -> None:
    try:
        folder.check_destination(out, replace_baseline=False)
    except NoVerdict as error:
        folder.refuse_baseline(out)
        say(f"moecheck: {error} The run continues, since a failure needs no folder. Any report there is an old one.")


@contextmanager
def _saving(job: _Run, run: Snapshot, engine: Engine, loaded: LoadedCode, send: Send) -> Iterator[Callable[[], None]]:
    """Yields what is to be done at each look, so that the run can be resumed."""

    def note_loaded_code() -> None:
        if job.is_resumable and has_user_kernel(job.recipe.target) and loaded.update():
            run.attachments[LOADED_CODE] = encode_checksums(loaded.checksums)
            send(Look(run.manifest, {}, attachments={LOADED_CODE: run.attachments[LOADED_CODE]}))

    def save() -> None:
        note_loaded_code()
        run.attachments |= _logs(engine)
        with suppress(NoVerdict):  # `store` tries again, and tells
            folder.write_snapshot(resuming.with_kept_items(run, job.earlier), job.out)

    def at_look() -> None:
        note_loaded_code()
        checkpoints.save_if_due()

    checkpoints = resuming.Checkpoints(run, save)
    note_loaded_code()
    try:
        yield at_look
    except (KeyboardInterrupt, UsageError):
        checkpoints.save()
        raise
    note_loaded_code()


def _is_among(out: Path, *inputs: Path | None) -> bool:
    return any(place and place.resolve() == out.resolve() for place in inputs)


def _logs(engine: Engine) -> dict[str, bytes]:
    return engine.logs() if isinstance(engine, Served) else {}
