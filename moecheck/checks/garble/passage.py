"""A reply beside its prompt, and the views of it that the rules share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import regex

MASK = "\ufffc"  # stands where a span was taken out, so that its neighbours do not become adjacent
CJK = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
WORD = regex.compile(rf"[{CJK}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{CJK}]]++", regex.V1)
FENCE = regex.compile(r"(```|^~~~)(?P<language>[\w+#]*+(?=\s))?(?P<code>.*?)(?:\1|\Z)", regex.S | regex.M)

# A URL, a UUID, a row of a hex dump with its characters, a range in a character class, and base64 or a hash.
_OPAQUE = regex.compile(
    r"(?:https?|ftp)://[!-~]++|\b\p{AHex}{8}(?:-\p{AHex}{4}){3}-\p{AHex}{12}\b"
    r"|^(?:0x)?\p{AHex}{4,16}+(?::|(?=  ))(?: {1,3}+(?:\p{AHex}{2}){1,2}+\b){4,32}+.{0,60}+"
    r"|\P{ASCII}-\P{ASCII}(?=[^\s\[\]]{0,30}+\])|(?<![A-Za-z0-9+/])(?P<encoded>[A-Za-z0-9+/]{24,}+)",
    regex.M,
)
_LOWERCASE_RUN = regex.compile(r"[a-z]{5,}+")
_INLINE_CODE = regex.compile(r"`[^`\n]{1,200}+`|\$(?=[^$\n]{0,40}(?:\\[a-z]|\w[{^_(]))[^$\n]{1,200}+\$")
_CODE_LAYOUT = regex.compile(r"(?:\t| {2})(?![A-Z\d ;,]++$)|\W?\||[$>] |#[a-z!]|/[/*]")
_CODE_SYNTAX = regex.compile(
    r"[A-Za-z]{2}(?:\(|\[|::|->|=[\w\"'/])|\w [-+:=!|]?=[~>]? |\": |\\[a-z]{2,20}+[{ ]|\d\d:\d\d|\b(?:import|SELECT) "
    r"| --?[A-Za-z][\w-]{0,30}+[ =]|[a-z\"')\]] ?\d?;$| (?:[{}|]|<-|[-=]>|&&)(?!\S)|\[\^|\(\?[:=!]|\\[dsw][+*{]"
)
_CODE_CONTENT = regex.compile(r"\p{L}|^\s++[\"'].*[\"'],?$")  # a letter, or a row of a picture in a string
# Brackets that need no partner: in escapes, strings, regular expressions, smileys, intervals and list labels.
_FREE_BRACKETS = regex.compile(
    r"\\.|([\"'])(?:[^\"'\s]{0,40}+|(?=[^\"'\n]{0,40}[a-z])(?:(?!\1).){1,80}+)\1|\[(?:\\.|[^\s\[\]]){1,60}+\]|:-?[()]"
    r"|(?<=\w\(|[=~] )/(?:\\.|\[(?:\\.|[^\]\n]){1,60}+\]|[^/\n]){2,200}+/"
    r"|[\[(][^\s()\[\],]{1,20}+, ?[^\s()\[\],]{1,20}+[\])]|(?m:^ {0,20}+[^\s()]{1,12}+\))"
)
_BRACKET = regex.compile(r"[()\[\]{}]")
OPENERS = {")": "(", "]": "[", "}": "{"}
_REQUEST_CHARS = 600


@dataclass(frozen=True)
class Passage:
    text: str
    prompt: str

    @cached_property
    def plain(self) -> str:
        """The text without the spans that look like noise when they are right."""
        return _OPAQUE.sub(_mask_opaque, self.text)

    @cached_property
    def unfenced(self) -> str:
        """The plain text without Markdown code and inline formulas."""
        return _INLINE_CODE.sub(MASK, FENCE.sub(MASK, self.plain))

    @cached_property
    def prose(self) -> str:
        """The unfenced text without the lines that read as code, a formula, a table or a log."""
        return "\n".join(MASK if is_code(line) else line for line in self.unfenced.split("\n"))

    @cached_property
    def request(self) -> str:
        """The prompt's end in lower case. Few-shot examples come earlier, and their words ask for nothing."""
        return self.prompt[-_REQUEST_CHARS:].lower()

    def asks_for(self, cue: regex.Pattern[str]) -> bool:
        return cue.search(self.request) is not None


def is_code(line: str) -> bool:
    """Whether the line is laid out as code or is dense with its syntax, and its brackets match."""
    has_syntax = _CODE_LAYOUT.match(line) or 8 * len(_CODE_SYNTAX.findall(line)) >= max(1, len(line.split()))
    return bool(has_syntax and _CODE_CONTENT.search(line)) and not is_tangled(line)


def is_tangled(code: str) -> bool:
    """Whether brackets cross, both as they stand and outside literals, whose ends a pattern can only guess."""
    return count_mismatched_brackets(code) >= 2 and count_mismatched_brackets(without_free_brackets(code)) >= 2


def without_free_brackets(text: str) -> str:
    return _FREE_BRACKETS.sub("x", text)


def count_mismatched_brackets(text: str) -> int:
    """Count closers of the wrong kind. A closer with nothing open may answer an opener before `text`."""
    opened: list[str] = []
    mismatched = 0
    for bracket in _BRACKET.findall(text):
        if bracket not in OPENERS:
            opened.append(bracket)
        elif opened:
            mismatched += opened.pop() != OPENERS[bracket]
    return mismatched


def peak(tokens: list[str], weigh: Callable[[str, str], float]) -> float:
    """Weigh each token beside the one before, and return the largest sum over a span: a healthy start dilutes nothing.

    A pair counts against the text once. Seen again, it is a habit of the writer's or a loop, which has its own rules.
    """
    seen: set[tuple[str, str]] = set()
    total = largest = 0.0
    for pair in pairwise(["", *tokens]):
        total = max(0, total + (min(0, weigh(*pair)) if pair in seen else weigh(*pair)))
        largest = max(largest, total)
        seen.add(pair)
    return largest


def windows(length: int, size: int) -> list[slice]:
    """Return overlapping slices, the last flush with the end."""
    return [*(slice(start, start + size) for start in range(0, length - size, size // 3)), slice(-size, None)]


def _mask_opaque(match: regex.Match[str]) -> str:
    if span := match["encoded"]:
        in_words = sum(map(len, _LOWERCASE_RUN.findall(span)))
        if span.isalpha() or span.isdigit() or len(set(span)) < 10 or in_words >= len(span) / 3:
            return span
    return f"{MASK}{match.start()}{MASK}"  # differs between spans, or a list of links would become a loop
