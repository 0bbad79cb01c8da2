"""For a kernel in the caller's own process: its exit(0) must not look like a test suite that passed."""

import ctypes
import faulthandler
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn
from unittest.mock import patch

from moecheck.supervision.calls import own_record

EXIT_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_exit = os._exit


@contextmanager
def guarding_exits() -> Iterator[None]:
    """Turns C's exit() and Python's os._exit() into a failure of the process. C's _exit() runs no handler."""
    guarded: int | None = os.getpid()  # a process that is forked meanwhile may end as it likes

    def fail() -> None:
        if os.getpid() == guarded:
            _fail()

    def exit_unless_guarded(code: int) -> NoReturn:
        fail()
        _exit(code)

    with patch.object(os, "_exit", exit_unless_guarded), _at_c_exit(fail):
        try:
            yield
        finally:
            guarded = None


@contextmanager
def _at_c_exit(action: Callable[[], None]) -> Iterator[None]:
    """Registers it as a C++ library does a destructor, since only those can be taken back. That calls it too."""
    libc = ctypes.CDLL(None) if os.name == "posix" else None
    if libc is None or not hasattr(libc, "__cxa_finalize"):
        yield
        return
    handler = EXIT_HANDLER(lambda _: action())
    owner = ctypes.cast(handler, ctypes.c_void_p)
    libc["__cxa_atexit"](handler, None, owner)
    if hasattr(libc, "__cxa_at_quick_exit"):
        libc["__cxa_at_quick_exit"](handler, owner)
    try:
        yield
    finally:
        libc["__cxa_finalize"](owner)


def _fail() -> NoReturn:
    with suppress(OSError):
        message = f"moecheck: Crash{own_record().read().in_words()}: the process was told to exit before the verdict.\n"
        os.write(2, message.encode())
    if faulthandler.is_enabled():  # as under pytest, which swallows that line but shows an abort's stack
        os.abort()
    _exit(1)
