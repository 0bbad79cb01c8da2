"""Kernels that a Python caller hands over as objects. A target holds only names, so each has one while it runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from moecheck.engines.import_scope import is_taken, own_modules

PLACE = "<python>"
_given: ContextVar[Callable[..., Any] | None] = ContextVar("kernel", default=None)


@contextmanager
def named(kernel: Callable[..., Any]) -> Iterator[str]:
    """By its module, if another process could import it from there."""
    module, name = getattr(kernel, "__module__", ""), getattr(kernel, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is kernel and not _is_shadowed(module):
        yield f"{module}:{name}"
        return
    token = _given.set(kernel)
    try:
        yield f"{PLACE}:{_label(kernel)}"
    finally:
        _given.reset(token)


def given_kernel() -> Callable[..., Any] | None:
    return _given.get()


def module_of(kernel: Callable[..., Any]) -> ModuleType | None:
    if isinstance(kernel, partial):
        return module_of(kernel.func)
    return sys.modules.get(getattr(kernel, "__module__", ""))


def _is_shadowed(module: str) -> bool:
    """By one in the working folder, which its name would then stand for."""
    package = module.partition(".")[0]
    return package in own_modules(module) and is_taken(package, Path.cwd())


def _label(kernel: Callable[..., Any]) -> str:
    if isinstance(kernel, partial):
        return f"partial({_label(kernel.func)})"
    return getattr(kernel, "__name__", type(kernel).__name__)
