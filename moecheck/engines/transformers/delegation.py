"""Seeing which built-in kernels run inside a backend, however it imported them."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from transformers.integrations import moe

from moecheck.engines.transformers.backends import builtin_kernels

# transformers swaps torch's grouped matmul for this loop, without a word, where the device has none.
GROUPED_MM_LOOP = "grouped_mm's fallback loop"


@contextmanager
def watch_builtins(experts: Any, seen: set[str]) -> Iterator[None]:
    called: set[CodeType] = set()

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            called.add(frame.f_code)

    previous = sys.getprofile()
    if previous is not None and not callable(previous):  # a profiler written in C, which could not be put back
        yield
        return
    for_threads = threading.getprofile()
    sys.setprofile(on_event)
    threading.setprofile(on_event)  # for the threads that the kernel starts
    try:
        yield
    finally:
        sys.setprofile(previous)
        threading.setprofile(for_threads)
        functions = builtin_kernels() | {"eager": type(experts).forward, GROUPED_MM_LOOP: moe._grouped_mm_fallback}
        seen |= {name for name, each in functions.items() if getattr(inspect.unwrap(each), "__code__", None) in called}
