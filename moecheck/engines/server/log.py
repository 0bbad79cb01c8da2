"""A server's log: its text, and the cause of a failure, which is seldom the last line."""

import re
from pathlib import Path

from moecheck.errors import UsageError

END_BYTES = 4 * 2**20  # of a longer log, this much of each end is read
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
CAUSE = re.compile(
    r"Value error, .+|\b\w{0,80}(?:Error|Exception): .+|(?<=\d E ).+|\berror: .+|Segfault .+|Segmentation fault.*"
    r"|GGML_ASSERT.+"
)
NO_CAUSE = re.compile(r"\b(?:WARNING|INFO|DEBUG|raise|except)\b|\[[WI]\]|validation error|Warning: ")
CAUSES_SHOWN, MAX_SHOWN = 2, 600


def read_log(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(END_BYTES)
            if path.stat().st_size > 2 * END_BYTES:
                file.seek(-END_BYTES, 2)
                content += b"\n[...]\n"
            content += file.read(END_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read the server's log {path}: {error.strerror}. Check the path.") from error
    return COLOURS.sub("", content.decode(errors="replace"))


def causes(log: str) -> list[str]:
    """The first errors: later ones only pass the news on from process to process."""
    matches = (CAUSE.search(line) for line in log.splitlines() if not NO_CAUSE.search(line))
    return list(dict.fromkeys(match[0].strip()[:MAX_SHOWN] for match in matches if match))[:CAUSES_SHOWN]


def last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][:MAX_SHOWN]


def last_value(pattern: str, log: str) -> str | None:
    return next(reversed(re.findall(pattern, log)), None)
