"""Repetition: of a character, a token or a phrase, exact or with small changes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from .passage import WORD, Passage, is_code, windows
from .repeats import Repeat, find_repeats

# The fewest copies that make a loop: as the whole reply, at its end, and inside it. A stuck model seldom recovers, so
# a repeat that ends gets more room. Fractions allow for a last copy that is cut short.
_LIMITS = {
    "space": (40, 60, 200),
    "newline": (16, 20, 40),
    "drawing": (12, 132, 240),
    "digit": (16, 32, 104),
    "character": (8, 12, 24),
    "ideograph": (8, 10, 16),
    "data": (10, 18, 70),
    "syllable": (6, 7, 10),
    "token": (4.5, 4.7, 8),
    "phrase": (3.8, 3.8, 5),
    "sentence": (2.8, 3, 5),
}
_STROKES = regex.compile(r"[^\w!?()'\"]++|_++")
_RULER = regex.compile(r"[-=_~^|+ ─━═]++")
_MARKS = regex.compile(r"[\p{P}\p{Sm} ]++")
_PICTURE = regex.compile(r"[\p{So}\s]++|.*?(?:(?:[^\w\s] ?){5}|\S {5,}+[^\w\s]).*+", regex.S)
_DATA = regex.compile(
    r"(?:[\W\d_]|\b(?:x|null|none|true|false|(?:0|(?<=\\))x[0-9a-f]{2}|ff|(?<=</)\w{1,8}+|td|br)\b)++", regex.I
)
_LIST_NUMBER = regex.compile(r"(?<!\S)\d{1,3}+[.)](?= )")
_LETTERS = regex.compile(r"[\p{Latin}\p{Cyrillic}]{48,}+")
_IN_STRING = regex.compile(r"(?:^|[\s(\[=,])[rfb]?[\"'][^\"']*+$")
_REPEAT_CUE = regex.compile(
    r"\brep[eé][até]|\brepit|wiederhol|повтор|重[复複]|繰り返|반복|[\d三四五六七八九十百] ?[遍回次行번]|over and over"
    r"|\bkeep (?:on )?\w+ing\b|\b(?:just|only|nothing but) the (?:word|phrase|letter)|in a row"
    r"|copies of|\b(?:veces|fois|vezes|volte|раза?)\b|(?:\d |f|n)mal\b|range\(|[\"'] ?\* ?\d"
    r"|(?:\b(?:write|say|print|type|output|copy|echo)\b|[\"”])[^\n]{0,120}\btimes\b(?! as| more)"
)
_MAKE_CUE = regex.compile(r"(?:^|[.:] |please |you )(?:write|type|draw|give|show|make|fill|gener|creat)|print|output")
_ONES = WORD.findall("three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen")
_TENS = WORD.findall("twenty thirty forty fifty sixty seventy eighty ninety hundred")
_NUMERALS = {word: n for n, word in enumerate(_ONES, 3)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_REFRAIN_CUE = regex.compile(
    r"\b(?:song|sing\b|shanty|hymn|verse|lyric|chorus|refrain|chant|poem|rhyme|lullaby|mantra|cheer|laugh|scream)"
)
# Units that rightly run long, by the words that ask for them.
_NOTATIONS = (
    (r"digits|decimal|binary|\bb(?:it|yte)s?\b|\bhex|dump|xxd|zero|googol|in full|进制", r"[\da-fA-Fx\s,.\\]+"),
    (r"\b(?:dna|m?rna|nucleotide|genom|telomer|codon)", r"[ACGTUN\s]+"),
    (r"\b(?:draw|ascii|art\b|pattern|banner|border|grid|maze|divider|(?:row|line) of)", r"[^\w!]+|\W*[XO_][\WXO]*"),
    (r"identical|\brepeat(?:ed|ing) \w* ?(?:lines|rows)|same (?:\w+ )?(?:line|row|message)", r"(?s)(?=.*\w).*\n.*"),
)


def find_loops(reply: Passage) -> Iterator[str]:
    text = _LIST_NUMBER.sub("1.", reply.plain)  # a loop may count its rounds
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    slack = 2 if reply.asks_for(_REFRAIN_CUE) else 1
    loops: dict[str, float] = {}
    for repeat in find_repeats(text):
        ends = repeat.end >= end - 2
        whole, tail, inside = _LIMITS[_kind(repeat, text, ends)]
        at_end = whole if repeat.start <= start else tail
        if repeat.copies >= slack * (at_end if ends else inside):
            loops[repeat.unit] = max(repeat.copies, loops.get(repeat.unit, 0))
    if not loops:
        # The prompt is read last: it is the longer text, and most replies show nothing.
        if slack == 1 and (loose := list(_loose_loops(reply))) and not reply.asks_for(_REPEAT_CUE):
            yield from loose
        return
    shown = [sorted(repeat.unit) for repeat in find_repeats(reply.request) if repeat.copies >= 4]
    for unit, copies in loops.items():
        if sorted(unit.lower()) not in shown and not _is_requested(unit, copies, reply):
            yield _reason(unit)


def _kind(repeat: Repeat, text: str, ends: bool) -> str:
    unit = repeat.unit
    if unit.isspace():
        return "newline" if "\n" in unit else "space"
    if unit.isdigit() and len(unit) == 1:
        return "digit"
    before = text[max(0, repeat.start - 300) : repeat.start]
    line = before.rpartition("\n")[2]
    # Lines are drawn anywhere, but a reply ends on one only under a heading or to match an earlier one.
    underlines = _RULER.fullmatch(unit) and not any(map(str.isalpha, line))
    in_string = len(unit) <= 3 and not ends and _IN_STRING.search(line)
    if in_string or _STROKES.fullmatch(unit) and (not ends or underlines or unit * 3 in before):
        return "drawing"
    if len(unit) == 1 and not _PICTURE.fullmatch(unit) or ends and _MARKS.fullmatch(unit):
        return "ideograph" if unit.isalpha() and unit >= "\u3000" else "character"
    if _DATA.fullmatch(unit) or "\n" in unit and (_PICTURE.fullmatch(unit) or not ends and is_code(line + unit)):
        return "data"
    if not _is_phrase(unit):
        return "token" if len(unit) >= 5 else "syllable"
    return "sentence" if len(unit.encode(errors="replace")) >= 24 else "phrase"


def _is_phrase(unit: str) -> bool:
    cut_word = unit[0].isalnum() and unit[-1].isalnum()  # the unit may start in the middle of one
    return len(WORD.findall(unit)) - cut_word >= 3 and len(unit) >= 5


def _reason(unit: str) -> str:
    if len(unit) == 1:
        return "repeated-character"
    return "phrase-loop" if _is_phrase(unit) and any(map(str.isalpha, unit)) else "token-loop"


def _is_requested(unit: str, copies: float, reply: Passage) -> bool:
    """Whether the prompt asks for this notation, for this many copies of something, or to repeat these words."""
    if any(regex.search(cue, reply.request) and regex.fullmatch(units, unit) for cue, units in _NOTATIONS):
        return not unit.isalnum() or set(reply.text.strip()) != {unit}
    asked = WORD.findall(reply.request)
    counts = [int(word) if word.isdecimal() else _NUMERALS.get(word, 0) for word in asked if len(word) < 10]
    words = WORD.findall(unit.lower() * 3)[1:-1] or [unit.strip().lower()]  # a unit may start in the middle of a word
    quoted = sum(word in reply.request for word in words) >= 0.6 * len(words)
    repeats = reply.asks_for(_REPEAT_CUE)
    if any(abs(copies - count) <= 0.6 + count / 20 for count in counts):
        is_named = quoted or bool(_STROKES.fullmatch(unit))
        return repeats or is_named and copies >= 10 or reply.asks_for(_MAKE_CUE) and (is_named or "\n" in unit)
    return repeats and quoted and not copies > 2 * max(counts, default=0) > 4  # far past the count, it is stuck


def _loose_loops(reply: Passage) -> Iterator[str]:
    """A few words or pieces of words that come back in changing order."""
    words = WORD.findall(reply.prose.lower())
    # DNA reuses its pieces too, but with an alphabet of four or five.
    if any(len(set(run)) > 5 and _variety(run, 5) <= 0.7 for run in _LETTERS.findall(reply.plain)):
        yield "token-loop"
    if sum(map(reply.prose.count, ",|\t")) >= 0.7 * len(words):  # a table or a list of a few values
        return
    end = words[-60:]
    if any(_stutters(words[span]) for span in windows(len(words), 24)):
        yield "token-loop"
    elif len(end) >= 32 and sum(map(str.isalpha, end)) >= 0.9 * len(end) and _variety(end, 3) <= 0.36:
        yield "phrase-loop"


def _stutters(words: Sequence[str]) -> bool:
    spelled = [word for word in words if word.isalpha() and len(word.encode()) > 1 and not _DATA.fullmatch(word)]
    doubled = [left for left, right in pairwise(words) if left == right and len(left) > 1 and left in spelled]
    return len(spelled) >= 18 and len(set(words)) <= 4 or len(doubled) >= 6 and len(set(doubled)) >= 3


def _variety(items: Sequence[str], size: int) -> float:
    """Return the share of the n-grams that are distinct."""
    grams = [tuple(items[index : index + size]) for index in range(len(items) - size + 1)]
    return len(set(grams)) / len(grams)
