"""judge(baseline, snapshot) -> Verdict. It needs no model."""

from moecheck.checks.comparability import differences_to_note, precision, require_comparable
from moecheck.checks.protocol import Terms
from moecheck.checks.ran import judge_what_ran
from moecheck.checks.registry import find_check
from moecheck.checks.verdict import CheckResult, Finding, Verdict
from moecheck.store.snapshot import Interruption, Snapshot


def judge(baseline: Snapshot | None, run: Snapshot) -> Verdict:
    manifest = run.manifest
    headers = {name: measurement.header for name, measurement in run.measurements.items()}
    if baseline:
        require_comparable(baseline, manifest.ran, headers)
    checks = [judge_check(name, baseline, run) for name in run.measurements]
    finished = any(not header.interruption for header in headers.values())
    if (ran := judge_what_ran(manifest.requested, manifest.ran, finished)).findings:
        checks.append(ran)
    return Verdict(manifest.requested, manifest.ran, checks, _notes(baseline, run))


def judge_check(name: str, baseline: Snapshot | None, run: Snapshot) -> CheckResult:
    measured = run.measurements[name]
    if measured.header.interruption:
        return _interrupted(name, measured.header.interruption)
    result = find_check(measured.header.kind).judge(name, measured, _terms(name, baseline, run))
    if not measured.header.complete:
        result.otherwise = "error"
        result.notes.append(
            "Stopped at the first failure; --keep-going runs the rest." if result.findings else "Unfinished."
        )
    elif result.status == "skipped" and run.manifest.fail_on_skipped:
        result.findings.append(Finding("The check was skipped, and the recipe has fail_on_skipped.", "skipped"))
    return result


def _terms(name: str, baseline: Snapshot | None, run: Snapshot) -> Terms:
    manifest = run.manifest
    tasks = sum(measurement.header.kind == "task" for measurement in run.measurements.values())
    return Terms(
        baseline=baseline.measurements.get(name) if baseline else None,
        dtype=manifest.ran.get("dtype", "float32"),
        alpha=manifest.false_alarm_budget / max(tasks, 1),
        across_precisions=baseline is not None and precision(baseline.manifest.ran) != precision(manifest.ran),
        allow_garbled=manifest.allow_garbled or (baseline is not None and baseline.manifest.allow_garbled),
        recording=manifest.role == "baseline" and baseline is None,
    )


def _interrupted(name: str, interruption: Interruption) -> CheckResult:
    if interruption.status != "fail":
        return CheckResult(name, interruption.message, otherwise=interruption.status)
    layers, counts = ([value] if value is not None else None for value in (interruption.layer, interruption.tokens))
    return CheckResult(
        name, "the backend failed", findings=[Finding(interruption.message, "kernel raises", layers, None, counts)]
    )


def _notes(baseline: Snapshot | None, run: Snapshot) -> list[str]:
    manifest, notes = run.manifest, []
    if baseline:
        notes += differences_to_note(baseline.manifest.ran, manifest.ran)
        if fault := baseline.manifest.requested.get("inject"):
            notes.append(f"The baseline itself was made with a fault injected: {fault}.")
        if left_out := [name for name in baseline.measurements if name not in run.measurements]:
            notes.append(f"Not run, though the baseline has them: {', '.join(left_out)}.")
    elif manifest.role == "run" and set(run.measurements) != {"audit"}:
        notes.append("No baseline was used: a change that keeps the model consistent with itself is not seen.")
    if manifest.requested.get("inject"):
        notes.append(f"A fault was injected: {manifest.requested['inject']}.")
    return notes
