"""A reply beside its prompt, and the views of it that the rules share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import regex

T = TypeVar("T")

MASK = "\ufffc"  # stands where a span was taken out, so that its neighbours do not become adjacent
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
WORD = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]++", regex.V1)

_VISIBLE = regex.compile(r"[^\s\p{Cf}]")
_URL = regex.compile(r"(?:https?|ftp)://[!-~]++")
_ENCODED = regex.compile(r"[A-Za-z0-9+/]{24,}+")
_UUID = regex.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", regex.I)
_LOWERCASE_RUN = regex.compile(r"[a-z]{5,}+")
_CODE = regex.compile(r"```(?:[^`]++|`(?!``))*+(?:```)?+|`[^`\n]{1,200}+`")
_REQUEST_CHARS = 600


@dataclass(frozen=True)
class Passage:
    text: str
    prompt: str

    @property
    def is_blank(self) -> bool:
        return not _VISIBLE.search(self.text)

    @cached_property
    def plain(self) -> str:
        """The text without URLs, UUIDs, base64 and hashes, which look like noise when they are right."""
        return _ENCODED.sub(_mask_encoded, _UUID.sub(_placeholder, _URL.sub(_placeholder, self.text)))

    @cached_property
    def prose(self) -> str:
        """The plain text without Markdown code."""
        return _CODE.sub(MASK, self.plain)

    @cached_property
    def request(self) -> str:
        """The prompt's end in lower case. Few-shot examples come earlier, and their words ask for nothing."""
        return self.prompt[-_REQUEST_CHARS:].lower()

    def asks_for(self, cue: regex.Pattern[str]) -> bool:
        return cue.search(self.request) is not None


def windows(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Overlapping slices, the last flush with the end, so that a healthy start cannot dilute a collapse."""
    for start in range(0, len(items) - size, size // 3):
        yield items[start : start + size]
    yield items[-size:]


def _placeholder(match: regex.Match[str]) -> str:
    """Differs between spans, or a list of links would become a loop."""
    return f"{MASK}{match.start()}{MASK}"


def _mask_encoded(match: regex.Match[str]) -> str:
    span = match[0]
    in_words = sum(map(len, _LOWERCASE_RUN.findall(span)))
    mixed = any(map(str.isdigit, span)) and any(map(str.isalpha, span))
    return _placeholder(match) if mixed and len(set(span)) >= 10 and in_words < len(span) / 3 else span
