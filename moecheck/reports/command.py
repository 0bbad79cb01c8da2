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


def hide_variable(name: str | None) -> None:
    """For a recipe's `api_key_env`, whose name need not look like a secret's."""
    if name:
        _arguments.set(portable_arguments(_arguments.get(), name))


def portable_arguments(arguments: Sequence[str], key_variable: str | None = None) -> list[str]:
    from moecheck.reports.server_values import ServerValues

    server, shown = ServerValues(key_variable, _portable_path), []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        flag, equals, value = argument.partition("=")
        if server.takes(before):
            shown.append(server.portable(before, argument))
        elif server.takes(flag) and equals:
            shown.append(f"{flag}={server.portable(flag, value)}")
        else:
            shown.append(_portable(argument, before))
    return shown


def _portable(argument: str, before: str) -> str:
    from moecheck.config.target import without_credentials

    if before == "--url":
        return without_credentials(argument) if "://" in argument else "..."
    if named := re.fullmatch(r"([\w-]+)=(.*)", argument, re.DOTALL):  # --flag=VALUE, or TASK=PATH
        return f"{named[1]}={_portable(named[2], named[1])}"
    return _portable_path(argument)


def _portable_path(argument: str) -> str:
    path = Path(argument)
    if not path.is_absolute():
        return argument
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else f"{PLACEHOLDER}/{path.name}"
