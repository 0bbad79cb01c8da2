"""Work in a process that may crash, hang, or leave processes of its own behind."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

CAN_FORK = sys.platform == "linux"
SECONDS_TO_STOP = 10
SECONDS_BETWEEN_LOOKS = 0.5
PR_SET_PDEATHSIG = 1

Send = Callable[[Any], None]


class Child:
    def __init__(self, process: Any, pipe: Connection) -> None:
        self._process, self._pipe = process, pipe
        self._descendants: set[psutil.Process] = set()

    @property
    def exit_code(self) -> int | None:
        """Minus the signal, if one ended it."""
        return self._process.exitcode

    def receive(self, timeout: float) -> Any:
        """The next thing that it sends, or None if it ends first."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            has_ended = not self._process.is_alive()
            # Once the child is gone, nothing says any more whose these were.
            self._note_descendants()
            if self._pipe.poll(min(left, SECONDS_BETWEEN_LOOKS)):
                with suppress(EOFError, OSError):
                    return self._pipe.recv()
                self._process.join(SECONDS_TO_STOP)
                return None
            if has_ended:
                return None
        raise TimeoutError

    def stop(self) -> None:
        """Asks first, so that servers and ranks are shut down in order."""
        self._note_descendants()
        try:
            self._process.terminate()
            self._process.join(SECONDS_TO_STOP)
        finally:
            self._note_descendants()
            self._process.kill()
            for process in self._descendants:
                with suppress(psutil.Error):
                    process.kill()
            self._process.join(SECONDS_TO_STOP)
            self._pipe.close()

    def _note_descendants(self) -> None:
        if self._process.is_alive():
            with suppress(psutil.Error):
                self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))


@contextmanager
def child(work: Callable[[Send], None], fork: bool) -> Iterator[Child]:
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    reading, writing = context.Pipe(duplex=False)
    process = context.Process(target=_main, args=(work, writing, os.getpid()))
    process.start()
    writing.close()
    started = Child(process, reading)
    try:
        yield started
    finally:
        started.stop()


def _main(work: Callable[[Send], None], pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform == "linux":  # or a night that was killed would go on beside the one that resumes it
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    with suppress(KeyboardInterrupt):
        if os.getppid() == parent:
            work(pipe.send)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
