"""judge(baseline, snapshot) -> Verdict. It needs no model."""

from dataclasses import replace

from moecheck.causes import Cause
from moecheck.checks.comparability import (
    changed_libraries,
    differences_to_note,
    finished_checks,
    how_to_leave_out,
    is_same_stack,
    require_comparable,
    require_known_precision,
    require_reference,
)
from moecheck.checks.protocol import JudgeContext
from moecheck.checks.ran import judge_what_ran
from moecheck.checks.registry import NEED_NO_BASELINE, find_check
from moecheck.checks.tasks.support import rests_on_tasks
from moecheck.compare.likelihood import SERVING_SHARE
from moecheck.compare.precision import arithmetic, gap_between
from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.errors import UsageError
from moecheck.store.snapshot import Interruption, Measurement, Snapshot

TESTED_BY_CHANCE = ("task", "speculation")  # the kinds that share the false-alarm budget


def judge(baseline: Snapshot | None, run: Snapshot, reference: Snapshot | None = None) -> Verdict:
    require_fit_to_judge(baseline, run, reference)
    tasks = [name for name, measurement in run.measurements.items() if measurement.header.kind == "task"]
    results = {name: judge_check(name, baseline, run, reference) for name in run.measurements if name not in tasks}
    tasks_alone = rests_on_tasks(results.values())
    results |= {name: judge_check(name, baseline, run, reference, tasks_alone) for name in tasks}
    checks = [results[name] for name in run.measurements]
    finished = any(not measurement.header.interruption for measurement in run.measurements.values())
    if (ran := judge_what_ran(run.manifest, finished)).findings:
        checks.append(ran)
    verdict = Verdict(run.manifest.requested, run.manifest.ran, checks, _notes(baseline, run, reference is not None))
    verdict.changed_libraries = changed_libraries(baseline.manifest, run.manifest) if baseline else {}
    return verdict


def require_fit_to_judge(baseline: Snapshot | None, run: Snapshot, reference: Snapshot | None) -> None:
    headers = {name: measurement.header for name, measurement in run.measurements.items()}
    if baseline:
        require_comparable(baseline, run.manifest.ran, headers)
        require_known_precision(baseline, run.manifest)
    if reference:
        require_reference(reference, baseline, run.manifest.ran, headers)


def judge_check(
    name: str, baseline: Snapshot | None, run: Snapshot, reference: Snapshot | None = None, tasks_alone: bool = False
) -> CheckResult:
    measured = run.measurements[name]
    header = measured.header
    if header.interruption:
        result = _interrupted(name, header.interruption)
        if header.interruption.status != "skipped" and measured.records:
            result.findings += _findings_before_interruption(name, baseline, run, reference)
    elif not (header.complete or measured.records):
        result = CheckResult(name, "unfinished", otherwise="error")
    else:
        context = replace(_context(name, baseline, run, reference), tasks_alone=tasks_alone)
        result = find_check(header.kind).judge(name, measured, context)
        if context.recording:  # its pass claims only that the measurement is fit to be stored
            result.could_fail = True
        if not header.complete:
            result.otherwise = "error"
            stopped = "Stopped at the first failure; `moecheck run --keep-going` runs the rest."
            result.notes.append(stopped if result.findings else "Unfinished.")
    could_not_run = header.complete and (header.interruption is not None or result.status == "skipped")
    if could_not_run and run.manifest.fail_on_skipped and not header.repeats:
        result.findings.append(Finding("The check was skipped, and the recipe has fail_on_skipped.", Cause.SKIPPED))
    if header.complete and header.interruption and result.status == "skipped" and _is_expected(name, baseline):
        result.summary = f"the baseline has it, but {result.summary}. {how_to_leave_out(name)}"
        result.otherwise = "error"
    # A broken kernel passes the scan, so among other checks it cannot be what a pass rests on.
    is_side_scan = header.kind == "scan" and len(run.measurements) > 1
    if not result.findings and (could_not_run or result.status == "skipped" or is_side_scan):
        result.could_fail = False
    return result


def _is_expected(name: str, baseline: Snapshot | None) -> bool:
    """A baseline's audit or scan says nothing of what another engine offers."""
    return baseline is not None and name in finished_checks(baseline) and name not in NEED_NO_BASELINE


def _context(name: str, baseline: Snapshot | None, run: Snapshot, reference: Snapshot | None) -> JudgeContext:
    manifest = run.manifest
    alpha, rescoring_alpha = _shares_of_budget(name, run)
    context = JudgeContext(
        baseline=baseline.measurements.get(name) if baseline else None,
        dtype=arithmetic(manifest.ran),
        alpha=alpha,
        rescoring_alpha=rescoring_alpha,
        gap=gap_between(baseline.manifest, manifest) if baseline else None,
        same_stack=baseline is not None and is_same_stack(baseline.manifest, manifest),
        allow_garbled=manifest.allow_garbled or (baseline is not None and baseline.manifest.allow_garbled),
        recording=manifest.role == "baseline" and baseline is None,
        reference=reference.measurements.get(name) if reference else None,
        reference_gap=gap_between(reference.manifest, manifest) if reference else None,
    )
    if first := run.measurements[name].header.repeats:
        stored = baseline.measurements.get(first) if baseline and not context.gap else None
        earlier = _with_noise(run.measurements[first], stored)
        return replace(context, baseline=earlier, gap=None, same_stack=False, reference=None, reference_gap=None)
    return context


def _shares_of_budget(name: str, run: Snapshot) -> tuple[float, float]:
    """For a check's score, and for its replies' likelihood. They are the same at every look."""
    budget, kinds = run.manifest.false_alarm_budget, [each.header.kind for each in run.measurements.values()]
    for_serving = SERVING_SHARE * budget * ("serving" in kinds)
    rescored = sum(
        bool(each.header.about.get("is_rescored")) for each in run.measurements.values() if each.header.kind == "task"
    )
    for_replies = SERVING_SHARE * budget * bool(rescored)
    for_scores = (budget - for_serving - for_replies) / max(sum(kind in TESTED_BY_CHANCE for kind in kinds), 1)
    if run.measurements[name].header.kind == "serving":
        return for_scores, for_serving
    return for_scores, for_replies / max(rescored, 1)


def _with_noise(measured: Measurement, source: Measurement | None) -> Measurement:
    noise = (source or measured).header.noise
    return replace(measured, header=measured.header.model_copy(update={"noise": noise}))


def _interrupted(name: str, interruption: Interruption) -> CheckResult:
    if interruption.status != "fail":
        return CheckResult(name, interruption.message, otherwise=interruption.status)
    layers, counts = ([value] if value is not None else None for value in (interruption.layer, interruption.tokens))
    finding = Finding(interruption.message, interruption.cause, layers, None, counts)
    return CheckResult(name, "the backend failed", findings=[finding])


def _findings_before_interruption(
    name: str, baseline: Snapshot | None, run: Snapshot, reference: Snapshot | None
) -> list[Finding]:
    """What the records so far show. The check is no pass anyway, so a baseline that cannot judge them is no error."""
    measured = run.measurements[name]
    so_far = replace(measured, header=measured.header.model_copy(update={"interruption": None}))
    try:
        require_fit_to_judge(baseline, replace(run, measurements={name: so_far}), reference)
        return find_check(so_far.header.kind).judge(name, so_far, _context(name, baseline, run, reference)).findings
    except UsageError:
        return []


def _notes(baseline: Snapshot | None, run: Snapshot, has_reference: bool) -> list[str]:
    manifest = run.manifest
    notes = list(manifest.ran.notes)
    if unverified := manifest.ran.unverified:
        note = f"The server gave no evidence of these, so they are unverified: {', '.join(unverified)}."
        if manifest.requested.get("url") and not manifest.ran.evidence:
            note += " Give its log, as in `moecheck run --server-log FILE`."
        notes.append(note)
    if baseline:
        notes += differences_to_note(baseline.manifest, manifest, has_reference)
        if fault := baseline.manifest.requested.get("inject"):
            notes.append(f"The baseline itself was made with a fault injected: {fault}.")
        if left_out := [name for name in finished_checks(baseline) if name not in run.measurements]:
            notes.append(f"Not run, though the baseline has them: {', '.join(left_out)}.")
    elif manifest.role == "run" and not {each.header.kind for each in run.measurements.values()} <= NEED_NO_BASELINE:
        notes.append("No baseline was used: a change that keeps the model consistent with itself is not seen.")
    if manifest.requested.get("inject"):
        notes.append(f"A fault was injected: {manifest.requested['inject']}.")
    return notes
