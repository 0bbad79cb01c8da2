from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from moecheck.errors import UsageError

Source = Annotated[Path, typer.Argument(metavar="HISTORY", help="The folder that `nightly` writes to, or one run's.")]
Out = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A .html, .md or .csv file. Repeatable. Default: report.html.")
]
Formats = dict[str, Callable[[], str]]


def report(history: Source, out: Out = None) -> int:
    """Write the report of a nightly history, or of one run."""
    from moecheck.reports.text import inert
    from moecheck.store.atomic import write_atomically
    from moecheck.store.folder import is_snapshot

    if not history.is_dir():
        raise UsageError(f"There is no folder {history}. Give the one that `moecheck nightly --history` wrote to.")
    formats = _of_run(history) if is_snapshot(history) else _of_history(history)
    paths = out or [Path("report.html")]
    for path in paths:
        if path.suffix.lower() not in formats or path.is_dir():
            raise UsageError(f"--out takes a file that ends in {' or '.join(formats)}, not {path}.")
    for path in paths:
        write_atomically(path, formats[path.suffix.lower()]().encode())
        print(inert(f"Wrote {path}."))
    return 0


def _of_run(run: Path) -> Formats:
    from moecheck.reports.files import stored_report
    from moecheck.reports.markdown import verdict_markdown
    from moecheck.reports.page import run_page

    if not (stored := stored_report(run)):
        raise UsageError(f"{run} holds no verdict: it is a baseline, or an unfinished run. `moecheck diff` judges it.")
    return {".html": lambda: run_page(stored), ".md": lambda: verdict_markdown(stored)}


def _of_history(history: Path) -> Formats:
    from moecheck.reports.history.overview import Overview
    from moecheck.reports.history.page import history_page
    from moecheck.reports.history.tables import history_csv, history_markdown
    from moecheck.store.history import RESULTS, read_history

    if not (results := read_history(history)):
        raise UsageError(f"{history} holds no JOB/NIGHT/{RESULTS}. Give the folder of `moecheck nightly --history`.")
    overview = Overview(results)
    return {
        ".html": lambda: history_page(history, overview),
        ".md": lambda: history_markdown(overview, history),
        ".csv": lambda: history_csv(results),
    }
