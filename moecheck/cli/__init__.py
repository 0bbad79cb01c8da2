"""The command line: one file a command. Each imports what it needs when it runs, so that --help is quick."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import typer

from moecheck.cli.exits import guarded, interruptible
from moecheck.errors import Terminated
from moecheck.reports.command import invoked_as

COMMANDS = [
    "run",
    "record",
    "diff",
    "accept",
    "audit",
    "garble",
    "selftest",
    "backends",
    "nightly",
    "report",
    "init",
    "schema",
]

app = typer.Typer(
    help="An accuracy gate for Mixture-of-Experts kernels and quantizers.",
    epilog="Exit codes: 0 pass, 1 fail, 2 wrong call or input, 125 no verdict.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in COMMANDS:
    if find_spec(f"moecheck.cli.{name}"):
        app.command()(interruptible(getattr(import_module(f"moecheck.cli.{name}"), name)))


def invoke(arguments: Sequence[str]) -> int:
    words = list(arguments) or ["--help"]
    with invoked_as(arguments):
        return guarded(lambda: app(words, "moecheck", standalone_mode=False), "--json" in words)


def main() -> None:
    # torch reads this when it starts. With huge pages, gigabytes of weights load in half the time on Linux.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    signal.signal(signal.SIGTERM, _terminate)
    sys.exit(invoke(sys.argv[1:]))


def _terminate(number: int, frame: object) -> None:
    raise Terminated
