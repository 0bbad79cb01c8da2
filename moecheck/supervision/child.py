"""A Python function in a process of its own, which may crash, hang, or leave processes behind."""

import atexit
import ctypes
import faulthandler
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from moecheck.errors import Crashed, Killed, Stopped, Terminated
from moecheck.supervision import calls
from moecheck.supervision.family import SECONDS_TO_STOP, Family, Process

CAN_FORK = sys.platform == "linux"
# A process brings these on itself. Any other signal came from outside.
FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS")
FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
LIBRARIES = (str(Path(os.__file__).parent), str(Path(__file__).parents[1]), "site-packages", "dist-packages")
MAX_STACK_BYTES = 2**16
SECONDS_BETWEEN_LOOKS = 0.5

Main = Callable[[Connection], None]


class Child:
    def __init__(self, main: Main, fork: bool, env: Mapping[str, str] | None = None, name: str = "the process") -> None:
        """Calls `main` with the other end of `pipe`. Without `fork` it is pickled for a new interpreter, with `env`."""
        self._name = name
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, far_end = Pipe()
        with far_end, tempfile.TemporaryFile() as record:
            record.truncate(calls.LAYOUT.size)
            self.calls = calls.CallRecord(record.fileno())
            descriptors = far_end.fileno(), record.fileno(), self._stack.fileno()
            self.family = Family(self._fork(main, descriptors) if fork else _spawn(descriptors, env or {}))
        # It waits for this, so no work starts before the watchdog has.
        with suppress(OSError):
            self.pipe.send(None if fork else main)

    def receive(self, seconds: float) -> Any:
        """The next thing that it sends. Raises TimeoutError, or Stopped if it ends first."""
        deadline = time.monotonic() + seconds
        while True:
            if self.family.has_exited():
                self.family.kill()  # a process that it forked would hold the pipe open
            if self.pipe.poll(min(seconds, SECONDS_BETWEEN_LOOKS)):
                try:
                    return self.pipe.recv()
                except (EOFError, OSError):
                    raise self.cause_of_death() from None
            if self.family.is_killed:
                raise self.cause_of_death()
            if time.monotonic() >= deadline:
                raise TimeoutError

    def close(self) -> None:
        self.pipe.close()
        try:
            self.family.stop_from_the_top()
        finally:
            self._stack.close()

    def cause_of_death(self) -> Stopped:
        """For a child that has ended, or closed its pipe, before its work was done."""
        self.family.wait(SECONDS_TO_STOP)
        self.family.kill()
        code, call = self.family.leader.poll() or 0, self.calls.read()
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        who = self._name.capitalize()
        if code < 0 and name not in FAULTS:
            hint = " The system does that when memory runs out." if name == "SIGKILL" else ""
            return Killed(f"{who} died (signal {-code}: {name}, from outside){call.in_words()}.{hint}")
        how = f"died of {name}{self.last_line()}" if code < 0 else f"exited with code {code} before the verdict"
        if call.state == calls.NOT_YET:
            return Killed(f"{who} {how}. No kernel had run in it, so this is a bug in moecheck or a library.")
        layer, tokens = (None if number == calls.UNKNOWN else number for number in (call.layer, call.tokens))
        return Crashed(f"Crash{call.in_words()}: {self._name} {how}.", layer, tokens)

    def last_line(self) -> str:
        """Where a fault or SIGTERM found it: the innermost line of the user's code, or else the innermost of all."""
        frames = list(FRAME.finditer(os.pread(self._stack.fileno(), MAX_STACK_BYTES, 0).decode(errors="replace")))
        if not frames:
            return ""
        frame = next((f for f in frames if not any(part in f["file"] for part in LIBRARIES)), frames[0])
        return f", in {frame['function']} ({Path(frame['file']).name}, line {frame['line']})"

    def _fork(self, main: Main, descriptors: tuple[int, int, int]) -> Process:
        flush_streams()  # or what is buffered would be written twice
        if pid := os.fork():
            return _Forked(pid)
        try:
            os.setsid()
            self.pipe.close()
            atexit._clear()  # those are the parent's
            _enter(main, *descriptors)
        finally:
            os._exit(1)


class _Forked:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        if self._code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self._code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # SIGCHLD is ignored, so the system has kept no status
                self._code = 0
        return self._code


def _spawn(descriptors: tuple[int, int, int], env: Mapping[str, str]) -> Process:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _enter; _enter(None, *{descriptors})"],
        stdout=2,
        pass_fds=descriptors,
        env={**os.environ, **env, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )


def _enter(main: Main | None, pipe: int, record: int, stack: int) -> NoReturn:
    """The child's whole life."""
    code = 0
    try:
        signal.signal(signal.SIGTERM, _terminate_once)
        faulthandler.enable(stack, all_threads=False)
        faulthandler.unregister(signal.SIGTERM)  # a child's child inherits it
        faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
        calls.share_record(record)
        connection = Connection(pipe)
        sent = connection.recv()
        (main or sent)(connection)
    except (Terminated, EOFError, ConnectionError):  # it was asked to end, or its parent is gone
        code = -signal.SIGTERM
    except KeyboardInterrupt:
        code = -signal.SIGINT
    except BaseException:
        traceback.print_exc()
        code = 1
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    atexit._run_exitfuncs()  # profilers and autotuners write their files here
    flush_streams()
    if code < 0:
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def _terminate_once(number: int, frame: object) -> None:
    """Slurm signals every process, and the supervisor's own SIGTERM must not then break off the saving."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise Terminated


def flush_streams() -> None:
    """Python's and C's."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
