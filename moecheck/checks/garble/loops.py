"""Repetition: of a character, a token or a phrase, exact or with small changes."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import pairwise

import regex

from .passage import WORD, Passage, windows
from .repeats import Repeat, find_repeats


class Reach(IntEnum):
    """How much of the reply a repeat takes. A stuck model seldom recovers, so a repeat that ends gets more room."""

    WHOLE = 0
    TAIL = 1
    INSIDE = 2


# The fewest copies that count as a loop, by Reach. Fractions allow for a last copy that is cut short.
_LIMITS = {
    "character": (8, 14, 24),
    "ideograph": (8, 10, 16),
    "digit": (16, 32, 104),
    "ruler": (12, 132, 240),
    "space": (40, 60, 200),
    "newline": (16, 20, 40),
    "syllable": (6, 7, 10),
    "token": (4.5, 4.7, 8),
    "data": (12, 20, 70),
    "pattern": (8, 12, 70),
    "phrase": (3.8, 3.8, 5),
    "sentence": (2.8, 3, 5),
}
_RULER = regex.compile(r"[-=_*#~.+^/\\|:%<> \u00b7\u2010-\u2015\u2500-\u25ff]++")
_DATA = regex.compile(
    r"(?:[\W\d_]|\b(?:x|null|none|true|false|(?:0|(?<=\\))x[0-9a-f]{2}|ff|(?<=</)\w{1,8}+|td|br)\b)++", regex.I
)
_IDEOGRAPH = regex.compile(r"\p{Han}")
_DELIMITER = regex.compile(r"[,|\t]")
_LIST_NUMBER = regex.compile(r"(?<!\S)\d{1,3}+[.)](?= )")
_LETTERS = regex.compile(r"[\p{Latin}\p{Cyrillic}]{48,}+")
_STUTTER_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*+|\S")
_REPEAT_CUE = regex.compile(
    r"\brepe[at]|\brépé|wiederhol|повтор|重复|重複|繰り返|반복|[\d五六七八九十百] ?[遍回次]|over and over"
    r"|\b(?:write|say|print|type|output|copy|echo)\b[^\n]{0,120}\btimes\b(?! as| more)"
)
_DRAW_CUE = regex.compile(r"\b(?:write|print|type|output|draw|give|make|fill|generate|create|initiali[sz]e)\b")
_REFRAIN_CUE = regex.compile(
    r"\b(?:song|sing\b|shanty|hymn|verse|lyric|chorus|refrain|chant|poem|rhyme|lullaby|mantra|cheer|laugh|scream)"
)
# Notations in which one symbol rightly runs long, by the words that ask for them.
_NOTATIONS = (
    (regex.compile(r"digits|decimal|binary|\bbits\b|\bhex|zeroe?s|googol|in full"), frozenset("0123456789fF")),
    (regex.compile(r"\b(?:dna|m?rna|nucleotide|genom|telomer|codon)"), frozenset("ACGTUN")),
)
_CHARACTER_NAMES = {"-": "dash", "*": "star", "#": "hash", ".": "dot", "_": "underscore", "\n": "blank"}
_GENERIC_NAMES = {"LATIN", "SMALL", "CAPITAL", "LETTER", "DIGIT", "SIGN", "MARK", "FULL", "LOW", "LINE", "WITH", "ONE"}


def find_loops(reply: Passage) -> Iterator[str]:
    text = _LIST_NUMBER.sub("1.", reply.plain)  # a loop may count its rounds
    shown = {_signature(repeat.unit) for repeat in find_repeats(reply.request) if repeat.copies >= 4}
    loops = list(_loops(text, reply))
    for unit in {loop.unit for loop in loops}:
        if _signature(unit) not in shown and not _is_requested(unit, reply):
            yield _reason(unit)
    if not loops:
        yield from _loose_loops(reply)


def _loops(text: str, reply: Passage) -> Iterator[Repeat]:
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    slack = 2 if reply.asks_for(_REFRAIN_CUE) else 1
    for repeat in find_repeats(text):
        if repeat.copies >= slack * _LIMITS[_kind(repeat, text)][_reach(repeat, start, end)]:
            yield repeat


def _reach(repeat: Repeat, start: int, end: int) -> Reach:
    if repeat.end < end - 2:
        return Reach.INSIDE
    return Reach.WHOLE if repeat.start <= start else Reach.TAIL


def _kind(repeat: Repeat, text: str) -> str:
    unit = repeat.unit
    if unit.isspace():
        return "newline" if "\n" in unit else "space"
    if _RULER.fullmatch(unit) and _may_be_ruler(repeat, text):
        return "ruler"
    if len(unit) == 1:
        if unit.isdigit():
            return "digit"
        return "ideograph" if _IDEOGRAPH.match(unit) else "character"
    if not any(map(str.isalnum, unit)):
        return "pattern"
    if _DATA.fullmatch(unit):
        return "data"
    if not _is_phrase(unit):
        return "token" if len(unit) >= 5 else "syllable"
    return "sentence" if len(unit.encode(errors="replace")) >= 24 else "phrase"


def _may_be_ruler(repeat: Repeat, text: str) -> bool:
    """Rules and borders are drawn anywhere, but a reply ends on one only under a heading or to match an earlier one."""
    if repeat.end < len(text) - 2:
        return True
    before = text[max(0, repeat.start - 1000) : repeat.start]
    underlines = not any(map(str.isalpha, before.rpartition("\n")[2])) and set(repeat.unit) <= set("-=_~|+ ─━═")
    return underlines or repeat.unit * 3 in before


def _is_phrase(unit: str) -> bool:
    words = WORD.findall(unit)
    cut_word = unit[0].isalnum() and unit[-1].isalnum()  # the unit may start in the middle of one
    return len(words) - cut_word >= 3 and len(unit) >= 5


def _reason(unit: str) -> str:
    if len(unit) == 1:
        return "repeated-character"
    return "phrase-loop" if _is_phrase(unit) and any(map(str.isalpha, unit)) else "token-loop"


def _signature(unit: str) -> frozenset[tuple[str, int]]:
    """The same wherever in its cycle the unit starts."""
    return frozenset(Counter(unit).items())


def _is_requested(unit: str, reply: Passage) -> bool:
    """Whether the prompt asks to repeat these words, or names this character, as in "print forty asterisks"."""
    if any(reply.asks_for(cue) and symbols >= set(unit) for cue, symbols in _NOTATIONS):
        return bool(set(reply.text.strip()) - set(unit))
    words = WORD.findall(unit.lower()) or unit.split()
    if words and reply.asks_for(_REPEAT_CUE):
        # A unit may start in the middle of a word, so read the words off several copies.
        quoted = {*WORD.findall(reply.request), *(mark for mark in reply.request if not mark.isalnum())}
        cycle = WORD.findall(unit.lower() * 3)[1:-1] or words
        if sum(word in quoted for word in cycle) >= 0.6 * len(cycle) or len(unit) > 1 and unit.lower() in reply.request:
            return True
    marks = set(unit) - set(" ,") if len(unit) <= 3 else set()
    return len(marks) == 1 and reply.asks_for(_DRAW_CUE) and _is_named(marks.pop(), reply.request)


def _is_named(character: str, request: str) -> bool:
    names = [name.lower() for name in unicodedata.name(character, "").split() if name not in _GENERIC_NAMES]
    names = [name for name in (*names, _CHARACTER_NAMES.get(character, "")) if len(name) > 2]
    return any(f" {name}" in request for name in names) or f"'{character.lower()}'" in request.replace('"', "'")


def _loose_loops(reply: Passage) -> Iterator[str]:
    if any(map(_is_glued_loop, _LETTERS.findall(reply.plain))):
        yield "token-loop"
    if reply.asks_for(_REPEAT_CUE) or reply.asks_for(_REFRAIN_CUE):
        return
    words = WORD.findall(reply.prose.lower())
    if len(_DELIMITER.findall(reply.prose)) >= 0.7 * len(words):  # a table or a list of a few values
        return
    if _stutters(reply.prose) or any(map(_has_few_words, windows(words, 24))):
        yield "token-loop"
    elif _has_few_phrases(words[-60:]):
        yield "phrase-loop"


def _has_few_words(words: Sequence[str]) -> bool:
    spelled = [word for word in words if word.isalpha() and (len(word) > 1 or not word.isascii())]
    return len(spelled) >= 18 and len(set(words)) <= 4 and not any(map(_DATA.fullmatch, spelled))


def _has_few_phrases(words: list[str]) -> bool:
    triples = list(zip(words, words[1:], words[2:], strict=False))
    if len(triples) < 30 or sum(map(str.isalpha, words)) < 0.9 * len(words):
        return False
    return len(set(triples)) <= 0.36 * len(triples)


def _stutters(text: str) -> bool:
    """Whether several different words come doubled in a short span, as in "the the cat cat sat sat"."""
    for window in windows(_STUTTER_WORD.findall(text), 24):
        doubled = [a for a, b in pairwise(window) if a == b and len(a) > 1]
        if len(doubled) >= 6 and len(set(doubled)) >= 3:
            return True
    return False


def _is_glued_loop(run: str) -> bool:
    """Whether a run of letters keeps reusing its pieces. DNA does too, but with an alphabet of four or five."""
    pieces = [run[index : index + 5] for index in range(len(run) - 4)]
    return len(set(run)) > 5 and len(set(pieces)) <= 0.7 * len(pieces)
