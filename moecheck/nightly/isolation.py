"""One cell under supervision, so that whatever happens to it costs one cell."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from moecheck.compare.verdict import giving_up
from moecheck.engines.server.redaction import Redactor
from moecheck.nightly.cells import Cell
from moecheck.nightly.summary import without_verdict
from moecheck.nightly.work import Outcome, with_all_files
from moecheck.reports.history.kinds import CANNOT_RUN, KERNEL_RAISED
from moecheck.store.environment import describe_environment
from moecheck.store.folder import is_snapshot
from moecheck.store.versions import own_versions
from moecheck.supervision.scratch import scratch_folder
from moecheck.supervision.supervisor import Supervisor

Work = Callable[[Cell, Path, Supervisor], Outcome]


def run_isolated(work: Work, cell: Cell, fork: bool) -> Outcome:
    started = time.monotonic()
    supervisor = Supervisor(timeout=math.inf, total_timeout=cell.allowance.timeout, fork=fork)
    with scratch_folder("cell") as scratch:
        out = Path(scratch, "run")
        try:
            outcome = work(cell, out, supervisor)
        except Exception as error:
            code, message = giving_up(error)
            message = Redactor(cell.recipe.target).portable(message.replace(str(out), "the cell's snapshot"))
            outcome = Outcome(without_verdict(code, KERNEL_RAISED if code == 1 else CANNOT_RUN, message))
            outcome.snapshot = with_all_files(out) if is_snapshot(out) else None  # with a server's log
    environment = describe_environment()
    versions = own_versions(cell.recipe.target.engine, environment["libraries"]) | outcome.fields.get("versions", {})
    seconds = round(time.monotonic() - started, 1)
    outcome.fields |= {"versions": versions, "seconds": seconds}
    return with_commit(outcome, environment)


def with_commit(outcome: Outcome, environment: Mapping[str, Any]) -> Outcome:
    uncommitted = bool(environment.get("git_uncommitted"))
    outcome.fields |= {"commit": environment["git_commit"], "uncommitted": uncommitted}
    if outcome.snapshot and uncommitted:  # a Ray node is told the commit, and cannot see the changes
        outcome.snapshot.manifest.environment["git_uncommitted"] = True
    return outcome
