"""The command that a report names, with no secret in it and nothing that tells where files lie."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

PLACEHOLDER = "PATH_TO"  # for a folder outside the working one

_arguments: ContextVar[Sequence[str]] = ContextVar("arguments", default=())


@contextmanager
def invoked_as(arguments: Sequence[str]) -> Iterator[None]:
    token = _arguments.set(arguments)
    try:
        yield
    finally:
        _arguments.reset(token)


def shown_command() -> str:
    """Empty when moecheck was called from Python."""
    arguments = portable_arguments(_arguments.get())
    return shlex.join(["moecheck", *arguments]) if arguments else ""


def portable_arguments(arguments: Sequence[str]) -> list[str]:
    return [_portable(argument, before) for before, argument in zip(["", *arguments], arguments, strict=False)]


def _portable(argument: str, before: str) -> str:
    from moecheck.config.target import without_credentials

    if before == "--url":
        return without_credentials(argument) if "://" in argument else "..."
    if named := re.fullmatch(r"([\w-]+)=(.*)", argument, re.DOTALL):  # --flag=VALUE, or TASK=PATH
        return f"{named[1]}={_portable(named[2], named[1])}"
    path = Path(argument)
    if not path.is_absolute():
        return argument
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else f"{PLACEHOLDER}/{path.name}"
