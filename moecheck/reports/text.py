"""Model output and users' text stay text: nothing in them may steer a terminal or a CI runner."""

import re

from rich.text import Text

# Control characters, lone surrogates, line separators, those that reorder a line, and two that XML forbids.
UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069\ufffe\uffff]")
# GitHub's runner obeys a line that starts with ::, and it and Azure's obey ##[ or ##vso[ anywhere.
RUNNER_COMMAND = re.compile(r"^[^\S\n]*(?=::)|##(?=\w*\[)", re.MULTILINE)


def inert(text: str) -> str:
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def inert_lines(text: str) -> str:
    return "\n".join(map(inert, text.split("\n")))


def plain(text: str, style: str = "") -> Text:
    """A Text, unlike a str, is never read as rich's markup."""
    return Text(inert(text), style)


def for_log(lines: str) -> str:
    """For text that is laid out already, since wrapping can bring any word to the start of a line."""
    return RUNNER_COMMAND.sub(r"\g<0>\\", lines)
