"""The command line: one file a command. Each imports what it needs when it runs, so that --help is quick."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from moecheck.cli import (
    accept,
    agent,
    audit,
    backends,
    compare,
    diff,
    examples,
    garble,
    init,
    nightly,
    record,
    report,
    run,
    scan,
    schema,
    selftest,
    trace,
)
from moecheck.cli.exits import guarded, interruptible
from moecheck.cli.streams import make_streams_lenient
from moecheck.errors import Terminated
from moecheck.reports.command import invoked_as

app = typer.Typer(
    help="An accuracy gate for Mixture-of-Experts kernels and quantizers.",
    epilog=f"{examples.block(examples.FIRST_STEPS)}\n\n"
    "Exit codes: 0 pass, 1 fail, 2 wrong call or input, 125 no verdict.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (
    run,
    record,
    diff,
    accept,
    audit,
    trace,
    scan,
    compare,
    garble,
    selftest,
    agent,
    backends,
    nightly,
    report,
    init,
    schema,
):
    name = module.__name__.rpartition(".")[2]
    app.command(epilog=examples.examples_of(name))(interruptible(getattr(module, name)))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"moecheck {version('moecheck')}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)]


@app.callback()
def _before_any_command(version: Version = False) -> None:
    pass


def invoke(arguments: Sequence[str], isolated: bool = False) -> int:
    """`isolated`: kernels run in a supervised child, as they do from a shell, and not in this process."""
    words = list(arguments) or ["--help"]
    with invoked_as(arguments):
        return guarded(lambda: app(words, "moecheck", standalone_mode=False, obj=isolated), "--json" in words)


def main() -> None:
    # torch reads this when it starts. With huge pages, gigabytes of weights load in half the time on Linux.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    signal.signal(signal.SIGTERM, _terminate)
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _hang_up)
    make_streams_lenient()
    sys.exit(invoke(sys.argv[1:], isolated=True))


def _terminate(number: int, frame: object) -> None:
    raise Terminated


def _hang_up(number: int, frame: object) -> None:
    """A terminal that closes sends two, and the second must not break off the cleaning up."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise Terminated
