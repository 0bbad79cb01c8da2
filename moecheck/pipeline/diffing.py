"""Judging one stored run against another, with no model."""

from pathlib import Path

from moecheck.checks.judging import judge
from moecheck.compare.verdict import Verdict
from moecheck.errors import UsageError
from moecheck.store.folder import read_snapshot


def diff(baseline: Path, run: Path, reference: Path | None = None, metric: str | None = None) -> Verdict:
    for path in filter(None, (baseline, run, reference)):
        if not path.exists():
            raise UsageError(f"{path} does not exist. Check the path.")
    if baseline.is_file() != run.is_file():
        raise UsageError("One is a file and one a folder. Give two snapshot folders, or two lm-eval samples files.")
    if not run.is_file():
        verdict = judge(read_snapshot(baseline), read_snapshot(run), read_snapshot(reference) if reference else None)
    elif reference:
        raise UsageError("--reference compares logprobs, and lm-eval's samples have none. Drop it.")
    else:
        from moecheck.checks.tasks.samples import read_samples, task_name

        verdict = judge(read_samples(baseline, task_name(run)), read_samples(run, task_name(run)))
    verdict.baseline, verdict.snapshot = str(baseline), str(run)
    verdict.reference = str(reference) if reference else None
    return verdict
