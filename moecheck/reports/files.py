"""The reports that are kept in a run's folder."""

import os
from pathlib import Path

from moecheck.compare.verdict import Verdict
from moecheck.reports.heat_map import heat_map, position_map
from moecheck.reports.junit import junit
from moecheck.reports.markdown import verdict_markdown
from moecheck.reports.page import run_page
from moecheck.reports.run_report import RunReport, decode, for_sharing
from moecheck.store.folder import read_attachment, read_manifest
from moecheck.store.snapshot import Snapshot

REPORTS = VERDICT, MARKDOWN, JUNIT, PAGE = "verdict.json", "verdict.md", "junit.xml", "report.html"


def report_files(verdict: Verdict, run: Snapshot, baseline: Snapshot | None) -> dict[str, bytes]:
    report, environment = for_sharing(verdict), run.manifest.environment
    report.created, report.heat_map = run.manifest.created, heat_map(verdict, run, baseline)
    report.position_map = position_map(run)
    report.commit, report.libraries = environment.get("git_commit"), environment.get("libraries", {})
    report.uncommitted = bool(environment.get("git_uncommitted"))
    report.baseline_from_here = _way_to_baseline(verdict)
    return rendered(report)


def rendered(report: RunReport) -> dict[str, bytes]:
    return {
        VERDICT: report.encode(),
        MARKDOWN: verdict_markdown(report).encode(),
        JUNIT: junit(report.verdict),
        PAGE: run_page(report).encode(),
    }


def stored_report(run: Path) -> RunReport | None:
    return decode(read_attachment(run, VERDICT), run / VERDICT) if VERDICT in read_manifest(run).files else None


def _way_to_baseline(verdict: Verdict) -> str | None:
    if not (verdict.baseline and verdict.snapshot and Path(verdict.baseline).is_absolute()):
        return None
    run, baseline = Path(verdict.snapshot).resolve(), Path(verdict.baseline).resolve()
    # A way that leads through the root would spell the full path out.
    return os.path.relpath(baseline, run) if run.parts[:2] == baseline.parts[:2] else None
