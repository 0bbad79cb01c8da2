"""Every way out of a command, as an exit code, and as JSON where that was asked for."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import typer

from moecheck.compare.verdict import Verdict, giving_up
from moecheck.errors import Crashed, NoVerdict, Terminated

INTERRUPTED, TERMINATED = 130, 143


def guarded(command: Callable[[], int], as_json: bool) -> int:
    try:
        return command()
    except typer.TyperException as error:
        return _give_up(2, f"{error.format_message()} See --help.", as_json)
    except (KeyboardInterrupt, typer.Abort) as error:
        if isinstance(error.__cause__ or error, Terminated):
            return _give_up(TERMINATED, "Terminated.", as_json)
        return _give_up(INTERRUPTED, "Interrupted.", as_json)
    except Crashed as crash:
        return _give_up(1, str(crash), as_json)
    except Exception as error:
        return _give_up(*giving_up(error), as_json)


def interruptible(command: Callable[..., int]) -> Callable[..., int]:
    """typer would turn an interrupt into a bare exit code, before `guarded` could say anything."""

    @wraps(command)
    def wrapper(**arguments: Any) -> int:
        try:
            return command(**arguments)
        except KeyboardInterrupt as interrupt:
            raise typer.Abort from interrupt

    return wrapper


def conclude(verdict: Verdict, as_json: bool) -> int:
    from moecheck.reports.terminal import print_verdict

    verdict.require_evidence()
    with printing_verdict(verdict.outcome):
        if as_json:
            print_json(verdict.as_json())
        else:
            print_verdict(verdict)
        if _is_under_github():
            from moecheck.reports.github import announce

            announce(verdict, sys.stderr if as_json else sys.stdout)
    return verdict.exit_code


@contextmanager
def printing_verdict(outcome: str) -> Iterator[None]:
    """A failure keeps its exit code even if it cannot be printed."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        message = f"Cannot print the verdict, which is '{outcome}': {error.strerror}."
        if outcome != "fail":
            raise NoVerdict(message) from error
        print(f"moecheck: {message}", file=sys.stderr)


def print_json(document: dict[str, Any]) -> None:
    # The same JSON, but a CI runner does not take a reply's ##[ for a command.
    print(re.sub(r"#(?=#\w*\[)", r"\\u0023", json.dumps(document, indent=1, default=str)))


def _give_up(code: int, message: str, as_json: bool) -> int:
    from moecheck.reports.text import for_log, inert_lines

    print(for_log(f"moecheck: {inert_lines(message)}"), file=sys.stderr)
    outcome = "fail" if code == 1 else "error"
    with suppress(OSError):
        if as_json:
            target: dict[str, Any] = {"requested": {}, "ran": {}}
            print_json({"verdict": outcome, "target": target, "checks": [], "error": message})
        if _is_under_github():
            from moecheck.reports.github import announce_giving_up

            announce_giving_up(outcome, message, sys.stderr if as_json else sys.stdout)
    return code


def _is_under_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true" or "GITHUB_STEP_SUMMARY" in os.environ
