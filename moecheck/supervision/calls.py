"""The kernel call in progress, kept in memory that the supervising process shares, so that it outlasts a crash."""

import mmap
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

LAYOUT = struct.Struct("4q")
UNKNOWN = -1
NOT_YET, RUNNING, RETURNED = range(3)


class Call(NamedTuple):
    beats: int  # grows with every sign of progress
    state: int
    layer: int
    tokens: int

    def in_words(self) -> str:
        """Such as ' in layer 3, on 16 tokens'. Empty if no kernel has run."""
        if self.state == NOT_YET:
            return ""
        if self.layer == UNKNOWN:
            return f" {'during' if self.state == RUNNING else 'after'} the kernel's import"
        place = f"in layer {self.layer}"
        if self.tokens != UNKNOWN:
            place += f", on {self.tokens} tokens"
        return f" {place}" if self.state == RUNNING else f" after the kernel's call {place}"


class CallRecord:
    def __init__(self, descriptor: int = -1) -> None:
        """Lies in this open file, or else in private memory."""
        self._memory = bytearray(LAYOUT.size) if descriptor < 0 else mmap.mmap(descriptor, LAYOUT.size)

    def read(self) -> Call:
        return Call(*LAYOUT.unpack_from(self._memory))

    def write(self, state: int, layer: int, tokens: int) -> None:
        # Not pack_into, which zeroes the memory first.
        self._memory[:] = LAYOUT.pack(self.read().beats + 1, state, layer, tokens)


_own = CallRecord()
KERNEL_IMPORTS: set[str] = set()  # the modules that were first imported within a `kernel_call`


def own_record() -> CallRecord:
    return _own


def share_record(descriptor: int) -> None:
    global _own
    _own = CallRecord(descriptor)


@contextmanager
def kernel_call(layer: int = UNKNOWN, tokens: int = UNKNOWN) -> Iterator[None]:
    """Marks code under test: a crash names this call, and --timeout limits it. With no layer, it is an import."""
    outer = _own.read()
    _own.write(RUNNING, layer, tokens)
    try:
        with noting_imports():
            yield
    finally:
        if outer.state == RUNNING:
            _own.write(RUNNING, outer.layer, outer.tokens)
        else:
            _own.write(RETURNED, layer, tokens)


@contextmanager
def noting_imports() -> Iterator[None]:
    count = len(sys.modules)
    try:
        yield
    finally:
        if len(sys.modules) > count:
            KERNEL_IMPORTS.update(list(sys.modules)[count:])


def heartbeat() -> None:
    """Says that work goes on, where it makes no call in Python, as under a CUDA graph."""
    _own.write(*_own.read()[1:])
