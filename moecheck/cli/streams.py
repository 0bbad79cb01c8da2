"""Standard output and error, made so that no reader and no encoding can change an exit code."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO


def make_streams_lenient() -> None:
    sys.stdout = _lenient(1, sys.stdout, BrokenPipeError)
    sys.stderr = _lenient(2, sys.stderr, OSError)


@contextmanager
def libraries_to_stderr() -> Iterator[None]:
    """Kernels and libraries print, some of them from C, and standard output is for the verdict alone."""
    from moecheck.supervision.child import flush_streams

    flush_streams()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        flush_streams()
        os.dup2(saved, 1)
        os.close(saved)


class _LenientFile(io.FileIO):
    """After its first error it writes to nowhere, so that the interpreter's last flush succeeds."""

    tolerated: type[OSError]

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            _discard_output(self.fileno())
            if not isinstance(error, self.tolerated):
                raise
            return len(content)


def _lenient(descriptor: int, stream: TextIO | None, tolerated: type[OSError]) -> TextIO:
    if stream is None:  # it was closed, and the next file to be opened would take its place
        _discard_output(descriptor)
    file = _LenientFile(descriptor, "w", closefd=False)
    file.tolerated = tolerated
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, errors="backslashreplace", line_buffering=True)


def _discard_output(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    if nowhere != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)
