"""Punctuation and digits with no structure. Tables, formulas and code have as few words, but keep to a grammar."""

from collections import Counter
from collections.abc import Iterator

import regex

from .reply import MASK, Reply

_WORD = regex.compile(rf"\p{{L}}{{3,}}+|[\p{{Han}}{MASK}]")
_LITERAL = regex.compile(r"\\.|\[\^?+[^\s\[\]]{1,60}+\]|\"[^\"\s]{1,40}+\"|'[^'\s]{1,40}+'|\.\.\.|\(\?[:=!]")
# Neighbours that neither prose, arithmetic nor common code puts together.
_CLASH = regex.compile(
    r"[,;] ?[,;.:!?]|[.:!?] [,;.:!?]|[.:!?][;]|[.!?]:|:[,.!?]|[(\[{] ?[,;%]|[-+=/&@#^] ?[,;)}]|[@#$%^&~] ?[@#%^&*!~]"
    r"|[，。、；：！？] ?[，。、；：,.;]"
)
_BRACKET = regex.compile(r"[()\[\]{}]")
_OPENER = {")": "(", "]": "[", "}": "{"}
_NUMBER = regex.compile(r"\d++")
_ONLY_PUNCTUATION = regex.compile(r"[\p{P}|`^~\s]{1,7}+")
_SYMBOL_CUE = regex.compile(
    r"regex|regular expression|ascii|brainf|morse|password|punctuation|symbol|operator|character|emoticon|kaomoji"
    r"|\b(?:perl|sed|awk|apl|sign)\b"
)
_NUMBER_CUE = regex.compile(
    r"\d|number|digit|decimal|binary|\bpi\b|prime|sequence|fibonacci|count|matri[xc]|table|csv|array|vector|dates?\b"
    r"|\b(?:list|data|values?|random|hex|ip|codes?|times?|scores?|years?)\b|coordinate|sudoku|factorial|[数數π]"
)


def find_soup(reply: Reply) -> Iterator[str]:
    stretches = [stretch.strip() for stretch in _WORD.split(reply.prose) if len(stretch) >= 12]
    if not reply.asks_for(_SYMBOL_CUE):
        if any(map(_is_symbol_soup, stretches)):
            yield "punctuation-soup"
        if _is_lone_mark(reply):
            yield "stray-token"
    unasked = bool(reply.prompt) and not reply.asks_for(_NUMBER_CUE)
    if any(_is_digit_soup(stretch, unasked) for stretch in stretches):
        yield "digit-soup"


def count_mismatched_brackets(text: str) -> int:
    """Closers of the wrong kind. A closer with nothing open may answer an opener before `text`."""
    opened: list[str] = []
    mismatched = 0
    for bracket in _BRACKET.findall(text):
        if bracket not in _OPENER:
            opened.append(bracket)
        elif opened:
            mismatched += opened.pop() != _OPENER[bracket]
    return mismatched


def _is_lone_mark(reply: Reply) -> bool:
    text = reply.text.strip()
    closes_prompt = any(_OPENER[mark] in reply.request for mark in text[:7] if mark in _OPENER)
    return bool(_ONLY_PUNCTUATION.fullmatch(text)) and not closes_prompt and text not in ("[]", "{}", "()")


def _is_symbol_soup(stretch: str) -> bool:
    bare = _LITERAL.sub("x", stretch)
    clashes = _CLASH.findall(bare, overlapped=True)
    mismatched = count_mismatched_brackets(bare)
    kinds = len(set(clashes)) + min(mismatched, 2)
    return kinds >= 4 and len(clashes) + mismatched >= 0.06 * len(bare)


def _is_digit_soup(stretch: str, unasked: bool) -> bool:
    numbers = _NUMBER.findall(stretch)
    digits = sum(map(len, numbers))
    if digits < 20 or digits < 0.3 * len(stretch) or "=" in stretch or "|" in stretch or "\\" in stretch:
        return False
    if unasked and digits >= 30 and "\n" not in stretch and not stretch.startswith((":", "(", "[")):
        return True
    separators = Counter(_NUMBER.split(stretch)[1:-1])
    is_sum = sum(count for separator, count in separators.items() if separator.strip(" ()$") in ("+", "*")) >= 3
    return (
        len(separators) >= min(9, max(7, 0.3 * len(numbers)))
        and len(numbers) >= 12
        and "\n" not in stretch
        and not is_sum
    )
