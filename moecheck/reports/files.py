"""The reports that are kept in a run's folder."""

import json

from moecheck.checks.verdict import Verdict
from moecheck.store.snapshot import Snapshot


def report_files(verdict: Verdict, run: Snapshot, baseline: Snapshot | None) -> dict[str, bytes]:
    return {"verdict.json": json.dumps(verdict.as_json(), indent=1, default=str).encode()}
