"""One run from start to end: find the baseline, measure, judge, and store the snapshot with its reports."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from moecheck.checks.audit import AuditPlan
from moecheck.checks.judging import judge
from moecheck.compare.verdict import Verdict
from moecheck.config.recipe import AuditSettings, Recipe
from moecheck.engines import open_engine
from moecheck.engines.protocol import Engine
from moecheck.engines.serving import Served
from moecheck.errors import NoVerdict, UsageError
from moecheck.pipeline import resuming, runner
from moecheck.pipeline.planning import plan_checks
from moecheck.reports.files import report_files
from moecheck.store import folder, places
from moecheck.store.snapshot import Manifest, Snapshot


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
) -> Verdict:
    if baseline and no_baseline:
        raise UsageError("--baseline and --no-baseline contradict each other. Drop one.")
    out = out or (resuming.latest_unfinished(recipe) if resume else places.new_run_folder())
    folder.check_destination(out, replace_baseline=False)
    if out.resolve() in (place.resolve() for place in (baseline, reference) if place):
        raise UsageError("--out names the folder of the baseline or the reference, which no run changes. Name another.")
    earlier = folder.read_snapshot(out) if resume and folder.is_snapshot(out) else None
    stored, finer = (folder.read_snapshot(place) if place else None for place in (baseline, reference))
    with opened(recipe, None if earlier else out) as engine:
        if not (baseline or no_baseline or set(recipe.checks) == {"audit"}):
            baseline = places.find_baseline(recipe.name, engine.ran())
            stored = folder.read_snapshot(baseline)
        plans = plan_checks(recipe, engine, by_name)
        snapshot = runner.start_snapshot(recipe, engine, plans)
        snapshot.manifest.environment["kernel"] = resuming.kernel_checksum(recipe.target.backend)
        if earlier and earlier.measurements:
            resuming.carry_over(earlier, snapshot)
        with _saving(snapshot, engine, out) as checkpoints:
            runner.Runner(engine, snapshot, stored, finer, keep_going, checkpoints.save_if_due).measure(plans)
    verdict = judge(stored, snapshot, finer)
    verdict.baseline = places.shown(baseline) if baseline else None
    verdict.reference = str(reference) if reference else None
    snapshot.attachments = _logs(engine)
    store(snapshot, verdict, stored, out)
    return verdict


def audit(recipe: Recipe, layers: Sequence[int] | None, seed: int, out: Path | None) -> Verdict:
    """It is stored only if that was asked for, or if there is a failing call to keep."""
    recipe = recipe.model_copy(update={"checks": ["audit"], "audit": AuditSettings(seed=seed)})
    destination = out or places.new_run_folder()
    folder.check_destination(destination, replace_baseline=False)
    with opened(recipe) as engine:
        if isinstance(engine, Served):
            raise UsageError("The audit must reach inside the model, and a server does not let it. Drop --engine.")
        snapshot = runner.measure(recipe, engine, {"audit": AuditPlan(recipe, engine, layers)}, None)
    verdict = judge(None, snapshot)
    if out or snapshot.measurements["audit"].attachments:
        store(snapshot, verdict, None, destination)
    return verdict


def store(snapshot: Snapshot, verdict: Verdict, baseline: Snapshot | None, out: Path) -> None:
    verdict.snapshot = str(out)
    snapshot.attachments |= report_files(verdict, snapshot, baseline)
    folder.write_snapshot(snapshot, out)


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
    folder.write_snapshot(Snapshot(manifest, attachments=logs), out)
    return f"The server's log is in {out}."


def dry_run(recipe: Recipe) -> str:
    with closing(open_engine(recipe.target)) as engine:
        commands = engine.dry_run() if isinstance(engine, Served) else "# the model runs in moecheck's own process"
    return f"{commands}\n# checks: {', '.join(recipe.checks)}"


@contextmanager
def _saving(snapshot: Snapshot, engine: Engine, out: Path) -> Iterator[resuming.Checkpoints]:
    def save() -> None:
        snapshot.attachments = _logs(engine)
        folder.write_snapshot(snapshot, out)

    checkpoints = resuming.Checkpoints(snapshot, save)
    try:
        yield checkpoints
    except KeyboardInterrupt:
        checkpoints.save()
        raise


def _logs(engine: Engine) -> dict[str, bytes]:
    return engine.logs() if isinstance(engine, Served) else {}
