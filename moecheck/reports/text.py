"""Model output and users' text stay text: nothing in them may steer a terminal."""

import unicodedata

from rich.text import Text

# Control characters, lone surrogates, and the format characters that reorder a line.
UNSAFE_CATEGORIES = ("Cc", "Cs")
BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def inert(text: str) -> str:
    return "".join(ascii(char)[1:-1] if _is_unsafe(char) else char for char in text)


def plain(text: str, style: str = "") -> Text:
    """A Text, unlike a str, is never read as rich's markup."""
    return Text(inert(text), style)


def _is_unsafe(char: str) -> bool:
    return unicodedata.category(char) in UNSAFE_CATEGORIES or char in BIDI_CONTROLS
