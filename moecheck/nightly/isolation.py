"""One cell in its own process, so that whatever happens to it costs one cell."""

import faulthandler
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from moecheck.compare.verdict import giving_up
from moecheck.engines.server.redaction import Redactor
from moecheck.nightly.cells import Cell
from moecheck.nightly.child import Send, child
from moecheck.nightly.summary import without_verdict
from moecheck.nightly.work import Outcome, with_all_files
from moecheck.reports.history.kinds import CANNOT_RUN, CRASHED, KERNEL_RAISED, TIMED_OUT
from moecheck.store.environment import describe_environment
from moecheck.store.folder import is_snapshot

Work = Callable[[Cell, Path], Outcome]

STACK = "stack.txt"
# The code under test is to blame for these, as for an exception. Any other signal came from outside.
FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")
FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')


def run_isolated(work: Work, cell: Cell, fork: bool, folder: Path | None = None) -> Outcome:
    """`folder` is where the cell's relative paths start."""
    started, timeout = time.monotonic(), cell.allowance.timeout
    with TemporaryDirectory(prefix="moecheck-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        try:
            with child(partial(_attempt, work, cell, scratch, folder), fork) as process:
                outcome = process.receive(timeout) or Outcome(_crashed(process.exit_code, _last_place(scratch)))
        except TimeoutError:
            reason = f"Stopped after {timeout:g} s{_last_place(scratch)}. If it needs longer, raise matrix.timeout."
            outcome = Outcome(without_verdict(125, TIMED_OUT, reason))
    environment = describe_environment()
    versions = environment["libraries"] | outcome.fields.get("versions", {})
    seconds = round(time.monotonic() - started, 1)
    outcome.fields |= {"versions": versions, "commit": environment["git_commit"], "seconds": seconds}
    return outcome


def _attempt(work: Work, cell: Cell, scratch: Path, folder: Path | None, send: Send) -> None:
    if folder:
        os.chdir(folder)
        sys.path.insert(0, str(folder))  # ahead of a stale copy that the node may have at the sender's own path
    stack = os.open(scratch / STACK, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    if os.name == "posix":
        faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
    out = scratch / "run"
    try:
        outcome = work(cell, out)
    except Exception as error:
        code, message = giving_up(error)
        message = Redactor(cell.recipe.target).portable(message.replace(str(out), "the cell's snapshot"))
        outcome = Outcome(without_verdict(code, KERNEL_RAISED if code == 1 else CANNOT_RUN, message))
        outcome.snapshot = with_all_files(out) if is_snapshot(out) else None  # with a server's log
    send(outcome)


def _crashed(code: int | None, place: str) -> dict[str, Any]:
    names = {-number: number.name for number in signal.Signals}
    if code not in names:
        return without_verdict(125, CRASHED, f"Its process ended with exit code {code} before there was a verdict.")
    hint = " The system does that when memory runs out." * (names[code] == "SIGKILL")
    return without_verdict(1 if names[code] in FAULTS else 125, CRASHED, f"Killed by {names[code]}{place}.{hint}")


def _last_place(scratch: Path) -> str:
    """The innermost line outside Python's and the libraries' own code, or else the innermost of all."""
    stack = scratch / STACK
    frames = list(FRAME.finditer(stack.read_text(errors="replace"))) if stack.is_file() else []
    if not frames:
        return ""
    libraries = (str(Path(os.__file__).parent), "site-packages", "dist-packages")
    frame = next((f for f in frames if not any(part in f["file"] for part in libraries)), frames[0])
    return f", in {frame['function']} ({Path(frame['file']).name}, line {frame['line']})"
