"""Does work that runs a kernel, so that whatever the kernel does, someone is left to give the verdict."""

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from moecheck.errors import Crashed, Follower, KernelError, NoVerdict, Stopped, TimedOut, UsageError, report_bug
from moecheck.supervision import calls
from moecheck.supervision.child import CAN_FORK, SECONDS_BETWEEN_LOOKS, Child, flush_streams
from moecheck.supervision.exit_guard import guarding_exits
from moecheck.supervision.family import SECONDS_TO_STOP
from moecheck.supervision.scratch import remove_abandoned_folders

DEFAULT_TIMEOUT = 3600
# A GPU's hang shows after the call has returned, where moecheck's own work needs time too.
MIN_TIMEOUT_BETWEEN_CALLS = 60
NEWS, RESULT, ERROR = range(3)

T = TypeVar("T")
Send = Callable[[Any], None]


def ignore(news: object) -> None:
    """A Send that no one listens to."""


@dataclass(frozen=True)
class Supervisor:
    isolated: bool = True  # False: in this process, where only an exit is guarded against
    timeout: float = DEFAULT_TIMEOUT  # seconds for one call of the kernel, or for its import
    total_timeout: float = math.inf
    fork: bool = CAN_FORK  # False: the work is pickled for a new interpreter

    def run(self, work: Callable[[Send], T], receive: Send = ignore) -> T:
        """Returns or raises as `work` does, or raises Stopped. What `work` sends on the way goes to `receive`."""
        remove_abandoned_folders()
        if not self.isolated or os.name != "posix":
            with guarding_exits():
                return work(receive)
        try:
            with closing(Child(partial(_serve, work), self.fork)) as child:
                kind, value = self._watch(child, receive)
                _see_off(child)
        finally:
            remove_abandoned_folders()  # the child's, if it crashed or had to be killed
        if kind == ERROR:
            raise value
        return value

    def _watch(self, child: Child, receive: Send) -> tuple[int, Any]:
        started = changed = time.monotonic()
        call = child.calls.read()
        while True:
            try:
                kind, value = child.receive(SECONDS_BETWEEN_LOOKS)
            except TimeoutError:
                pass
            else:
                if kind != NEWS:
                    return kind, value
                receive(value)
            now, latest = time.monotonic(), child.calls.read()
            if latest != call:
                call, changed = latest, now
            if now - changed > self._patience(call):
                reason = f"No progress for {self._patience(call):g} s{call.in_words()}"
                raise _timed_out(child, reason, "--timeout")
            if now - started > self.total_timeout:
                raise _timed_out(child, f"Stopped after {self.total_timeout:g} s{call.in_words()}", "matrix.timeout")

    def _patience(self, call: calls.Call) -> float:
        if call.state == calls.RUNNING:
            return self.timeout
        if call.state == calls.RETURNED and call.layer != calls.UNKNOWN:
            return max(self.timeout, MIN_TIMEOUT_BETWEEN_CALLS)
        return math.inf  # a download may take any time, and servers have time-outs of their own


IN_PROCESS = Supervisor(isolated=False)


def _serve(work: Callable[[Send], Any], pipe: Connection) -> None:
    def send(news: Any) -> None:
        with suppress(OSError):  # the supervisor has stopped listening, and SIGTERM is on its way
            pipe.send((NEWS, news))

    ending: tuple[int, Any]
    try:
        ending = RESULT, work(send)
    except (UsageError, NoVerdict, KernelError, Stopped, Follower) as error:
        ending = ERROR, error
    except Exception as error:
        ending = ERROR, NoVerdict(report_bug(error))
    flush_streams()
    pipe.send(ending)


def _see_off(child: Child) -> None:
    """The work is done, so a crash on the way out is told, and changes nothing."""
    child.family.wait(SECONDS_TO_STOP)
    if child.family.leader.poll() and isinstance(child.cause_of_death(), Crashed):
        print(f"moecheck: The kernel's process crashed at its exit{child.last_line()}.", file=sys.stderr)


def _timed_out(child: Child, reason: str, setting: str) -> TimedOut:
    child.pipe.close()
    child.family.stop_from_the_top()
    return TimedOut(f"{reason}{child.last_line()}. If it needs longer, raise {setting}.")
