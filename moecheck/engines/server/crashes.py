"""Whether a server crashed by itself or was stopped, from its log and its exit code.

Its workers are not moecheck's children, so only the log tells how they ended. The first sign there decides: when one
process is killed, the others often crash on their way out.
"""

import re
import signal
from dataclasses import dataclass

from moecheck.engines.server.failures import MAX_LENGTH
from moecheck.errors import Crashed
from moecheck.supervision.child import FAULTS

CRASH = re.compile(
    r"Segfault encountered|Segmentation fault.*|Caught signal 11 .*|GGML_ASSERT\(.*"
    r"|Fatal Python error: (?:Aborted|Bus error|Illegal instruction|Floating.point exception)"
    r"|(?:died unexpectedly|crashed).{0,20}exit code:? -(?:4|6|7|8|11)\b"
    r"|(?:an )?illegal (?:memory access|instruction was).*|device-side assert triggered|misaligned address"
    r"|unspecified launch failure|CUDA_ERROR_ILLEGAL_\w+|Memory access fault by GPU"
)
MACHINE_FAULT = re.compile(
    r"out of memory|OutOfMemoryError|std::bad_alloc|can(?:not|'t) allocate memory|No space left on device"
    r"|uncorrectable (?:ECC|NVLink) error",
    re.IGNORECASE,
)
# A process is gone, or the server was told to stop.
LOSS = re.compile(
    r"(?:died|exited) unexpectedly|crashed with exit code|Child process unexpectedly failed|Parent process exited"
    r"|Connection closed by peer|Read error .*Connection reset by peer|remote process exited"
    r"|\[shutdown\]|Shutting down|SIGTERM received"
)
KILLED = re.compile(r"exit code:? -(?:9|15)\b|SIGTERM received")
# These may quote a prompt, or warn of what has not happened.
CHATTER = re.compile(r"\b(?:DEBUG|INFO|WARNING)\b|\[[WI]\d*[ \]]")
WEIGHTS_LOADED = re.compile(r"Model loading took|Loading weights took|Load weight end|warming up the model")
SHELL_SIGNAL_BASE = 128  # a wrapper exits with this plus the signal that ended the server


class ServerCrashed(Crashed):
    """It brings the server's log along, since there may be no run yet that would keep it."""

    log = ""


@dataclass(frozen=True)
class Death:
    is_crash: bool
    evidence: str
    is_unexplained: bool = False  # a process is gone, as after a kill and after a kernel's exit() alike


def cause_of_death(log: str, exit_code: int | None) -> Death | None:
    """`log` starts where the model could first run. None: nothing tells, and the server may well be alive."""
    for line in log.splitlines():
        if death := _sign_in(line):
            return death
    if name := _signal_name(exit_code):
        return Death(name in FAULTS, name)
    return None


def after_loading(log: str) -> str | None:
    """A server warms its kernels up before it is ready. Until it has its weights, a crash is one of its set-up."""
    loaded = WEIGHTS_LOADED.search(log)
    return log[loaded.end() :] if loaded else None


def _sign_in(line: str) -> Death | None:
    if not CHATTER.search(line):
        if match := MACHINE_FAULT.search(line):
            return Death(False, match[0])
        if match := CRASH.search(line):
            return Death(True, match[0].strip()[:MAX_LENGTH])
    if match := LOSS.search(line):
        return Death(False, match[0], is_unexplained=not KILLED.search(line))
    return None


def _signal_name(exit_code: int | None) -> str | None:
    if exit_code is None:
        return None
    numbers = (-exit_code, exit_code - SHELL_SIGNAL_BASE)
    return next((known.name for known in signal.Signals if known in numbers), None)
