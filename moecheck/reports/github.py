"""Under GitHub Actions: the step's summary, and an annotation for each finding."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from moecheck.compare.verdict import Verdict
from moecheck.reports.command import shown_command
from moecheck.reports.markdown import giving_up_markdown, verdict_markdown
from moecheck.reports.run_report import for_sharing
from moecheck.reports.text import for_log, inert

MAX_ANNOTATIONS = 10  # GitHub shows no more of a step's errors
MAX_SUMMARY = 1_000_000  # bytes; GitHub drops a summary of over 1 MiB whole

Annotation = tuple[str, str, str]  # level, title, message


def announce(verdict: Verdict, log: TextIO) -> None:
    _publish(verdict_markdown(for_sharing(verdict), MAX_SUMMARY), _annotations(verdict), log)


def announce_giving_up(outcome: str, message: str, log: TextIO) -> None:
    _publish(giving_up_markdown(outcome, message, shown_command()), [("error", "moecheck", message)], log)


def _annotations(verdict: Verdict) -> Iterator[Annotation]:
    if unverified := verdict.ran.unverified:
        yield "warning", "moecheck: unverified", f"There is no evidence of {', '.join(unverified)}."
    # Every check's first, so that one check's many findings do not crowd out another's only one.
    for check in verdict.checks:
        if check.status in ("fail", "error"):
            yield "error", f"moecheck: {check.name}", check.findings[0].message if check.findings else check.summary
    for check in verdict.checks:
        yield from (("error", f"moecheck: {check.name}", finding.message) for finding in check.findings[1:])


def _publish(summary: str, annotations: Iterable[Annotation], log: TextIO) -> None:
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for level, title, message in list(annotations)[:MAX_ANNOTATIONS]:
            title = _data(title).replace(":", "%3A").replace(",", "%2C")
            print(f"::{level} title={title}::{_data(message)}", file=log, flush=True)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(summary.encode()[:MAX_SUMMARY].decode(errors="ignore") + "\n")
        except OSError as error:  # the verdict stands without it
            print(f"moecheck: Cannot write the step summary: {error.strerror}.", file=sys.stderr)


def _data(text: str) -> str:
    return for_log(inert(text)).replace("%", "%25")
