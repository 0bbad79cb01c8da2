"""The failures that are not verdicts on a measurement, each with its exit code."""

import os
import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """The call or an input is wrong. Exit 2."""


class Unsupported(UsageError):
    """The engine cannot do this check. Among others it is skipped, or has no verdict if the engine does offer it."""


class NoVerdict(Exception):
    """The machine could not produce the evidence. Exit 125."""


class AgentError(NoVerdict):
    """moecheck's agent does not work in this server. The other checks still run."""


class NonFiniteReply(NoVerdict):
    """A server could not write its reply, since it held NaN. In a check that is a failure."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, as an exception, so that it cleans up as Ctrl-C does."""


class KernelError(Exception):
    """The backend under test raised, or returned something that is not an output. Exit 1."""

    is_crash = False  # its process or device can do no more

    def __init__(self, message: str, layer: int, tokens: int) -> None:
        super().__init__(message)
        self.layer = layer
        self.tokens = tokens

    def __reduce__(self) -> tuple:
        return type(self), (str(self), self.layer, self.tokens)


class Stopped(Exception):
    """A process ended before its work did. What it had measured until then is still judged."""


class Crashed(Stopped):
    """It died, or exited, after code under test had run in it. Exit 1."""

    def __init__(self, message: str, layer: int | None = None, tokens: int | None = None) -> None:
        super().__init__(message)
        self.layer = layer
        self.tokens = tokens


class Killed(Stopped, NoVerdict):
    """By something other than the code under test."""


class TimedOut(Stopped, NoVerdict):
    """No one can tell a hang from slow work, so it is no verdict."""


class Follower(SystemExit):
    """Under torchrun, every rank but the first leaves with this: only rank 0 gives a verdict."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    names = sorted(known)
    by_case = {known.casefold(): known for known in names}
    close = get_close_matches(name.casefold(), by_case, n=1)
    hint = f" Did you mean '{by_case[close[0]]}'?" if close else ""
    listing = f" Choose from: {', '.join(names)}." if len(names) <= 50 else ""
    return UsageError(f"Unknown {kind} '{name}'.{hint}{listing}")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def report_bug(error: Exception) -> str:
    if os.environ.get("MOECHECK_TRACEBACK"):
        traceback.print_exception(error)
    return f"This is a bug in moecheck or a library ({describe(error)}). MOECHECK_TRACEBACK=1 shows where."
