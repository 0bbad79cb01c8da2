"""The command line: one file a command. Each imports what it needs when it runs, so that --help is quick."""

import os
import sys
from collections.abc import Sequence

import typer

from moecheck.cli import audit, backends, diff, garble, record, run, selftest
from moecheck.cli.exits import guarded

app = typer.Typer(
    help="An accuracy gate for Mixture-of-Experts kernels and quantizers.",
    epilog="Exit codes: 0 pass, 1 fail, 2 wrong call or input, 125 no verdict.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run.run, record.record, diff.diff, audit.audit, garble.garble, selftest.selftest, backends.backends):
    app.command()(command)


def invoke(arguments: Sequence[str]) -> int:
    return guarded(lambda: app(list(arguments) or ["--help"], "moecheck", standalone_mode=False), "--json" in arguments)


def main() -> None:
    # torch reads this when it starts. With huge pages, gigabytes of weights load in half the time on Linux.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    sys.exit(invoke(sys.argv[1:]))
