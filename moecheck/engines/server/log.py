"""A server's log file, of any length: the evidence of its last start, and its two ends."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from moecheck.errors import UsageError

LOG_FILE = "server.log"
END_BYTES = 4 * 2**20  # of a longer excerpt, this much of each end is kept
MAX_LINE_BYTES = 2**20
# torch logs it as an ERROR when a profiler starts outside the main thread, and then works.
FROM_THE_AGENTS_PROFILER = "External init callback must run in same thread"
COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Start:
    """What is kept of one start of the server."""

    offset: int = 0
    lines: list[str] = field(default_factory=list)  # those with a keyword
    phrases: set[str] = field(default_factory=set)  # those of the recipe that were seen
    earlier_phrases: set[str] = field(default_factory=set)  # those seen before this start's first line


class ServerLog:
    """Every line is looked at once, so that none is missed and a second look costs only what is new.

    `first_line` is in the first line of each start. Without it, the whole file is one start.
    """

    def __init__(self, path: Path, keywords: Sequence[str], phrases: Sequence[str], first_line: str | None) -> None:
        self._path, self._keywords, self._phrases, self._first_line = path, keywords, phrases, first_line
        self._start, self._has_started = Start(), False
        self._offset, self._last_line = 0, b""

    def last_start(self) -> Start:
        with self._opened() as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # it was rotated, or written anew
                self._offset, self._last_line, self._start.offset = 0, b"", 0
            file.seek(self._offset)
            while raw := file.readline(MAX_LINE_BYTES):
                line = _decoded(raw)
                if not raw.endswith(b"\n") and len(raw) < MAX_LINE_BYTES:
                    return self._with_unfinished(line)
                self._look_for_start(line)
                self._keep(line, self._start)
                self._offset, self._last_line = self._offset + len(raw), raw
        return self._start

    def size(self) -> int:
        with self._opened() as file:
            return file.seek(0, os.SEEK_END)

    def text(self) -> str:
        """All of a short log. Of a long one, the two ends of its last start."""
        return self.since(0 if self.size() <= 2 * END_BYTES else self.last_start().offset)

    def since(self, offset: int) -> str:
        with self._opened() as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(offset)
            content = file.read(END_BYTES)
            if size - offset > 2 * END_BYTES:
                file.seek(size - END_BYTES)
                # Without the two words that were cut, since half a secret would not be known for one.
                start, end = content.rsplit(maxsplit=1)[:-1], file.read(END_BYTES).split(maxsplit=1)[1:]
                return _decoded(b"\n".join([*start, b"[...]", *end]))
            return _decoded(content + file.read(END_BYTES))

    def _look_for_start(self, line: str) -> None:
        if not self._first_line or self._first_line not in line:
            return
        if self._has_started:
            self._start = Start(self._offset, earlier_phrases=self._start.earlier_phrases | self._start.phrases)
        self._has_started = True

    def _keep(self, line: str, start: Start) -> None:
        if any(keyword in line for keyword in self._keywords):
            start.lines += line.splitlines()  # a progress bar shares its line, after a carriage return
        if FROM_THE_AGENTS_PROFILER not in line:
            start.phrases.update(phrase for phrase in self._phrases if phrase.lower() in line.lower())

    def _with_unfinished(self, line: str) -> Start:
        """The last line counts for now, and is read again once it is whole."""
        start = Start(self._start.offset, [*self._start.lines], {*self._start.phrases}, self._start.earlier_phrases)
        self._keep(line, start)
        return start

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            if self._path.exists() and not self._path.is_file():
                raise UsageError(f"The server's log {self._path} is no regular file. Send the log to one, and name it.")
            with self._path.open("rb") as file:
                yield file
        except OSError as error:
            raise UsageError(f"Cannot read the server's log {self._path}: {error.strerror}. Check the path.") from error


def first_value(pattern: str, log: str) -> str | None:
    match = re.search(pattern, log)
    return match[1] if match else None


def last_value(pattern: str, log: str) -> str | None:
    return next(reversed(re.findall(pattern, log)), None)


def _decoded(content: bytes) -> str:
    return COLOURS.sub("", content.decode(errors="replace"))
