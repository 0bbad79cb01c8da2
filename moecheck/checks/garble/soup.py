"""Punctuation and digits with no structure. Tables, formulas and code have as few words, but keep to a grammar."""

from collections.abc import Iterator

import regex

from .passage import MASK, Passage

_WORD = regex.compile(rf"\p{{L}}{{3,}}+|[\p{{Han}}{MASK}]")
_LITERAL = regex.compile(
    r"\\.|\[\^?+[^\s\[\]]{1,60}+\]|\"[^\"\s]{1,40}+\"|'[^'\s]{1,40}+'|\.\.\.|\(\?[:=!]|(?<=[-+*/=:] )\.\d"
)
# Neighbours that neither prose, arithmetic nor common code puts together.
_CLASH = regex.compile(
    r"[,;] ?[,;.:!?]|[.:!?] [,;.:!?]|[.:!?][;]|[.!?]:|:[,.!?]|[(\[{] ?[,;%]|[-+=/&@#^] ?[,;)}]|[@#$%^&~] ?[@#%^&*!~]"
    r"|[-+*/=<] [*/=%^]|[*/=<] >|[=*/] [.,;]|[<=]\*|=\. "
    r"|[，。、；：！？] ?[，。、；：,.;]"
)
# Brackets that need no partner: in strings, escapes, intervals, smileys and list labels.
_FREE_BRACKETS = regex.compile(
    r"\\.|\"[^\"\n]{0,80}+\"|'[^'\n]{0,40}+'|:-?[()]"
    r"|[\[(][^\s()\[\],]{1,20}+, ?[^\s()\[\],]{1,20}+[\])]"
    r"|(?m:^ {0,20}+[^\s()]{1,12}+\))"
)
_MALFORMED = regex.compile(r",,|\s[.,]\s|\s,\d|(?<![\d.,:/-])0\d(?![\d:/.-])")
_BRACKET = regex.compile(r"[()\[\]{}]")
_OPENER = {")": "(", "]": "[", "}": "{"}
_NUMBER = regex.compile(r"\d++")
_ONLY_PUNCTUATION = regex.compile(r"[\p{P}|`^~\s]{1,7}+")
_SYMBOL_CUE = regex.compile(
    r"regex|regular expression|ascii|brainf|morse|password|punctuation|symbol|operator|character|emoticon|kaomoji"
    r"|\b(?:perl|sed|awk|apl|sign)\b"
)
_EMOTICON = regex.compile(r"(?<!\S)[:;]['-]?[()DP](?!\S)")
_ADRIFT = regex.compile(r"\s[.,;]|[.,;:-][.,;:]")
_MARK = regex.compile(r"[!-/:-@\[-`{-~，。、；：！？（）]")
_PICTURE_CUE = regex.compile(r"\b(?:draw|art\b|face|smiley|emoji|shrug|swear|censor|keyboard|bracket|parenthes)")
_NOTATION_CUE = regex.compile(
    r"[\d=+*/\\(\[{<`$]|code|program|function|script|bash|shell|pattern|match|syntax"
    r"|formula|equation|express|latex|json"
)
_WHOLE_NUMBER = regex.compile(r"(?:(?<!\S)[-+$#])?\d++(?:[.,:/-]\d++)*+%?")
_NUMBER_CUE = regex.compile(
    r"\d|number|digit|decimal|binary|\bpi\b|prime|sequence|fibonacci|count|matri[xc]|table|csv|array|vector|dates?\b"
    r"|\b(?:list|data|values?|random|hex|ip|codes?|times?|scores?|years?)\b|phone|coordinate|sudoku|factorial|[数數π]"
)


def find_soup(reply: Passage) -> Iterator[str]:
    stretches = [stretch.strip() for stretch in _WORD.split(reply.prose) if len(stretch) >= 12]
    if not reply.asks_for(_SYMBOL_CUE):
        if any(map(_is_symbol_soup, stretches)) or _has_tangled_brackets(reply.plain) or _ends_in_marks(reply):
            yield "punctuation-soup"
        if _is_lone_mark(reply):
            yield "stray-token"
    unasked = bool(reply.prompt) and not reply.asks_for(_NUMBER_CUE)
    if any(_is_digit_soup(stretch, unasked) for stretch in stretches) or _ends_in_digits(reply, unasked):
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


def _has_tangled_brackets(text: str) -> bool:
    """Code that has lost its syntax. One slip can upset every later bracket, so judge short spans."""
    bare = _FREE_BRACKETS.sub(" ", text)
    return any(
        count_mismatched_brackets(span) >= 2 and count_mismatched_brackets(span) + len(set(_CLASH.findall(span))) >= 4
        for span in (bare[start : start + 150] for start in range(0, len(bare), 50))
    )


def _is_lone_mark(reply: Passage) -> bool:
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
    if digits < max(14, 0.25 * len(stretch)) or any(mark in stretch for mark in "=|\\"):
        return False
    one_line = "\n" not in stretch
    if unasked and digits >= 30 and one_line and not stretch.startswith((":", "(", "[")):
        return True
    separators = _NUMBER.split(stretch)[1:-1]
    if any(map(str.isalpha, stretch)) and not _MALFORMED.search(stretch):  # chess moves, formulas, units
        return False
    if len(numbers) < 12 or sum(separator.strip(" ()$") in ("+", "*", "×") for separator in separators) >= 3:
        return False
    # Data keeps to a few separators, and writes its numbers properly.
    slips = len(_MALFORMED.findall(stretch))
    kinds = len(set(separators))
    if slips >= 3:
        return kinds >= 5
    return one_line and kinds >= (7 if slips else 11)


def _wordless_end(reply: Passage) -> str:
    """What follows the last word. A collapse runs to the end, so less evidence is enough there."""
    return _WORD.split(reply.prose)[-1].strip()


def _ends_in_marks(reply: Passage) -> bool:
    """Whether the reply trails off in clashing marks. Fewer clashes do where the prompt calls for words."""
    end = _wordless_end(reply)
    bare = _LITERAL.sub("x", _EMOTICON.sub("x", end))
    marks = _MARK.findall(bare)
    kinds = len(set(marks))
    if len(marks) < max(6, 0.2 * len(bare)) or kinds < 4 or reply.asks_for(_PICTURE_CUE):
        return False
    faults = len(set(_CLASH.findall(bare, overlapped=True))) + min(2, _count_stray_closers(reply, bare))
    wants_words = bool(reply.prompt) and not reply.asks_for(_NOTATION_CUE)
    has_none = not any(map(str.isalpha, reply.prose))
    varied = kinds >= max(7, len(marks) / 2)  # a notation reuses its marks
    return faults >= 3 or faults + varied + wants_words + (wants_words and has_none) >= 4


def _count_stray_closers(reply: Passage, end: str) -> int:
    """Closers in `end` that answer no opener, in the reply or in the prompt that it continues."""
    text = reply.request + reply.prose.rstrip()
    balance = sum(
        max(0, min(end.count(closer), text.count(closer) - text.count(opener))) for closer, opener in _OPENER.items()
    )
    return max(balance, count_mismatched_brackets(end))


def _ends_in_digits(reply: Passage, unasked: bool) -> bool:
    """Whether numbers stand side by side with stray marks between them. A list keeps to one separator."""
    end = _wordless_end(reply)
    gaps = _WHOLE_NUMBER.split(end)[1:-1]
    if len(gaps) < 6 or any(mark in end for mark in "=|\\") or any(map(str.isalpha, "".join(gaps))):
        return False
    adjacent = gaps.count(" ")
    if unasked and adjacent >= 9 and end[0].isdigit() and end[-1].isdigit() and "\n" not in end:
        return True
    kinds = len({gap.strip() for gap in gaps})
    slips = len({gap for gap in gaps if _ADRIFT.search(gap)}) + bool(_MALFORMED.search(end))
    return adjacent + slips >= 3 and slips + unasked > 0 and kinds + min(slips, 3) + unasked >= 5
