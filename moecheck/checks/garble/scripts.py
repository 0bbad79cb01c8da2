"""Writing systems that neither the prompt nor the reply's own language accounts for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import regex

from .passage import Passage, windows

_SCRIPTS = ("Latin", "Greek", "Cyrillic", "Arabic", "Hebrew", "Hangul", "Thai", "Devanagari", "Bengali", "Tamil")
_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
_NAMED = "".join(rf"\p{{{name}}}" for name in _SCRIPTS)
_LETTERS = {name: rf"[\p{{{name}}}&&\p{{L}}]" for name in _SCRIPTS} | {
    "CJK": f"[{_CJK}]",
    "Other": rf"[\p{{L}}--[{_NAMED}{_CJK}\p{{Common}}]]",
}
_RUN = regex.compile("|".join(rf"(?P<{name}>{one}[{one}\p{{M}}]*+)" for name, one in _LETTERS.items()), regex.V1)
_DENSE = {"CJK", "Hangul"}  # one character says as much as several letters
_RESEMBLES_LATIN = {"Cyrillic", "Greek"}
_LANGUAGE_CUE = regex.compile(
    r"translat|language|multiling|alphabet|\bscripts?\b|unicode|chinese|mandarin|cantonese|japanese|kanji|[ai]gana"
    r"|katakana|korean|hangul|russian|ukrainian|cyrillic|greek|arabic|persian|farsi|urdu|hebrew|hindi|sanskrit"
    r"|bengali|tamil|\bthai\b|翻译|翻譯|翻訳|[语語]|번역|перев[ое]д|tradu[ciz]|übersetz",
    regex.I,
)
_POLYGLOT_CUE = regex.compile(r"languages|scripts|multiling|pinyin|romaji|stroke|tokeni[sz]|segment")
_GLOSS_CUE = regex.compile(
    r"\b(?:words?|characters?|terms?|phrase|means?|meaning|called|named?|known|written|says?|said|reads?|hello)\b",
    regex.I,
)
_OPENS_QUOTE = regex.compile(r"[(\[\"'“‘«「『（《*|:：=>/—–\n-] ?$")
_ENDS_ITEM = regex.compile(r"[,.!?;，。！？、]|$")
_CLOSES_QUOTE = regex.compile(r" ?[)\]\"'”’»」』）》*|:(（<—–]")
_PUNCTUATION = regex.compile(r"[，。、：；！？「」|:,!(/\n]")
_HAN = regex.compile(r"\p{Han}")
# Each of these encodings puts its everyday characters first, which gives a frequency table for free.
_EVERYDAY_HAN = {"gb2312": b"\xd8", "big5": b"\xc7", "shift_jis": b"\x99"}


@dataclass(frozen=True)
class Run:
    """Adjacent letters of one script."""

    script: str
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


def find_foreign_scripts(reply: Passage) -> Iterator[str]:
    text = reply.prose
    if text.isascii() or not (runs := _runs(text)):
        return
    expected = {run.script for run in _runs(reply.prompt)}
    main = _main_script(runs)
    about_language = reply.asks_for(_LANGUAGE_CUE) or bool(_LANGUAGE_CUE.search(text))
    strays = sum(_is_splice(left, right, main, expected) for left, right in pairwise(runs))
    if not about_language:
        strays = max(strays, _count_intruders(text, runs, expected | {main, "Latin"}))
    if strays >= 3 or _has_rare_han(text) or (not reply.asks_for(_POLYGLOT_CUE) and _is_shredded(text, runs)):
        yield "mixed-scripts"
    elif strays:
        yield "stray-token"


def _runs(text: str) -> list[Run]:
    runs = [Run(match.lastgroup or "", *match.span()) for match in _RUN.finditer(text)]
    return [run for run in runs if run.script != "Greek" or run.length > 2]  # shorter is mathematics


def _main_script(runs: list[Run]) -> str:
    sizes: Counter[str] = Counter()
    for run in runs:
        sizes[run.script] += run.length * (4 if run.script in _DENSE else 1)
    return sizes.most_common(1)[0][0]


def _is_splice(left: Run, right: Run, main: str, expected: set[str]) -> bool:
    """Whether one word is made of two scripts that no language joins."""
    pair = {left.script, right.script}
    if left.end != right.start or pair == {"CJK", "Hangul"} and main == "Hangul":
        return False
    if "Latin" not in pair:
        return True
    other = (pair - {"Latin"}).pop()
    if other not in _RESEMBLES_LATIN:  # the others put their particles and endings on Latin terms
        return other != main and other not in expected
    return min(left.length, right.length) > 1 or other != main


def _count_intruders(text: str, runs: list[Run], expected: set[str]) -> int:
    """Count foreign phrases that are not quoted, glossed or listed, as a writer would."""
    phrases = [phrase for phrase in _phrases(runs) if phrase.script not in expected]
    return sum(not _is_presented(text, phrase) for phrase in phrases)


def _phrases(runs: list[Run]) -> list[Run]:
    phrases = runs[:1]
    for run in runs[1:]:
        last = phrases[-1]
        if run.script == last.script and run.start - last.end <= 2:
            phrases[-1] = Run(run.script, last.start, run.end)
        else:
            phrases.append(run)
    return phrases


def _is_presented(text: str, phrase: Run) -> bool:
    before, after = text[max(0, phrase.start - 30) : phrase.start], text[phrase.end : phrase.end + 20]
    if _GLOSS_CUE.search(before) or _GLOSS_CUE.search(after):
        return True
    if before.endswith((", ", "! ", "！ ", "? ", ". ", "、", "，")) and _ENDS_ITEM.match(after):
        return True
    return bool(_OPENS_QUOTE.search("\n" + before[-3:]) or _CLOSES_QUOTE.match(after))


def _is_shredded(text: str, runs: list[Run]) -> bool:
    """Whether the script flips every word or two, with too little punctuation for a sentence or a table."""
    for window in windows(runs, 12):
        span = text[window[0].start : window[-1].end]
        marks = len(_PUNCTUATION.findall(span))
        flips = sum(left.script != right.script for left, right in pairwise(window))
        if flips >= 4 and marks < flips / 2 and len({run.script for run in window}) >= 4:
            return True
        pieces = [run.length for run in window if run.script == "CJK"]
        interrupted = flips >= 2 or any(map(str.isdigit, span))
        if len(pieces) >= 6 and sum(pieces) <= 2.2 * len(pieces) and interrupted and not marks and " " in span:
            return True
    return False


def _has_rare_han(text: str) -> bool:
    rare = [not _is_everyday(character) for character in _HAN.findall(text)]
    return any(sum(window) >= max(6, 0.4 * len(window)) for window in windows(rare, 24))


def _is_everyday(character: str) -> bool:
    return any(b"" < character.encode(codec, "ignore") < limit for codec, limit in _EVERYDAY_HAN.items())
