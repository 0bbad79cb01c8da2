"""Scraps in the place of words: loose letters, digits and marks, each malformed in its own way."""

from collections.abc import Iterator

import regex

from .passage import MASK, Passage
from .soup import NOTATION_CUE, SYMBOL_CUE

_EDGES = regex.compile(r"^[(\[\"“*_]{1,3}+(?=\w)|(?<=[\w%])[)\]\"”*_]{0,3}+(?:[.,;:!?]|\.\.\.)?[)\"”*]{0,2}+$")
_WORD = regex.compile(
    rf"(?=.*[aeiouy\P{{ASCII}}])\p{{Lu}}?\p{{Ll}}{{2,}}+(?:['’/-]\p{{L}}++)*+"
    rf"|[^\WAEIOU\d]{{1,2}}[AEIOU][^\WAEIOU\d]{{1,2}}|.*(?:\p{{Lo}}{{2}}|{MASK}).*"
)
_STUTTER = regex.compile(r"^(?=\w{2,12}$)(?!\w*[AEIOU][^\WAEIOU\d]+[AEIOU]).*(\p{Lu}).{0,3}\1")
_WORD_PIECE = regex.compile(
    r"^\p{Ll}{1,5}\p{Lu}{1,3}$|^[b-df-hj-np-tv-z]{2,4}\d$|^-?(?:ing|ed|ness|ly|[a-z]{0,2}tion\w{0,3})$"
)
_MARK_ADRIFT = regex.compile(
    r"^[,;_')]\w|^\.\p{L}|\w[(,;][,;]$|\w\($|\w\)\w|^[,;)\]}]++$|^\w{1,3}_$|\w\.\.$|^\.\.$|^=\w|\d[.,;][,;]"
)
# With their weights. A notation such as chess, chords or part numbers has one or two of these habits. Noise has many.
_HABITS = {
    regex.compile(r"^[^\P{L}aIx]$"): 1,  # a lone letter
    regex.compile(r"^\d{1,2}\p{Lu}{1,3}\d|\p{Lu}\d{1,3}\p{Lu}"): 1,  # letters and digits in turn
    regex.compile(r"^0(?:\d?$|\p{L})"): 1,  # a zero that leads nothing
    regex.compile(r"^[b-df-hj-np-tv-xz]{2,4}$"): 1,  # no vowel
    _STUTTER: 1,
    _WORD_PIECE: 2,
    _MARK_ADRIFT: 2,
}
_SHAPES = ((r"\p{Lu}++", "A"), (r"[\p{Ll}\p{Lo}]++", "a"), (r"\d++", "1"), (r"[^Aa1]++", "."))
_SEPARATOR = regex.compile(r"[^\s,],(?= )|: | [|+=→] |\w[+=][\w<]")
_COLUMN_GAP = regex.compile(r"\S(?:\t| {2})")
MIN_SCRAPS, MAX_SCRAPS = 4, 16
MIN_CODE_CHARS = 40  # a shorter text has too little syntax to pass for code


def find_scraps(reply: Passage) -> Iterator[str]:
    is_beside_code = reply.prose != reply.unfenced and len(reply.text) > MIN_CODE_CHARS
    if is_beside_code or len(_COLUMN_GAP.findall(reply.unfenced)) >= 3 or reply.asks_for(SYMBOL_CUE):
        return
    wants_words = bool(reply.prompt) and not reply.asks_for(NOTATION_CUE)
    stretches = _stretches(reply.unfenced if wants_words else reply.prose)
    for stretch in stretches:
        # A collapse runs to the end, so less evidence is enough there, and less still where words were called for.
        doubt = (stretch is stretches[-1]) * (1 + wants_words)
        if len(stretch) >= MIN_SCRAPS and _count_faults(stretch[-MAX_SCRAPS:]) + doubt >= 6:
            yield "word-salad"


def _stretches(text: str) -> list[list[str]]:
    """Split the text wherever two words follow each other."""
    stretches: list[list[str]] = [[]]
    after_word = True
    for chunk in text.split():
        is_word = bool(_WORD.fullmatch(_EDGES.sub("", chunk)))
        if is_word and after_word:
            stretches.append([])
        else:
            stretches[-1].append(chunk)
        after_word = is_word
    return stretches


def _count_faults(chunks: list[str]) -> int:
    if len(_SEPARATOR.findall(" ".join(chunks))) >= max(2, 0.25 * len(chunks)):  # a list or a formula
        return 0
    scraps = [_EDGES.sub("", chunk) for chunk in chunks]
    if min(map(len, scraps)) > 1 and not any(map(_WORD_PIECE.search, scraps)):  # codes, each of them whole
        return 0
    habits = sum(weight for habit, weight in _HABITS.items() if any(map(habit.search, scraps)))
    # A broken model keeps coming back to the same few characters, within its scraps and from one to the next.
    characters = regex.findall(r"[\p{Lu}\d]", "".join(scraps))
    echoes = len(characters) >= 7 and len(set(characters)) <= 0.6 * len(characters)
    stutters = len({frozenset(scrap) for scrap in filter(_STUTTER.search, scraps)}) >= 2
    is_mixed = min(map(len, scraps)) == 1 and len(set(map(_shape, scraps))) >= 3
    return habits + echoes + (echoes and stutters) + is_mixed


def _shape(scrap: str) -> str:
    for pattern, mark in _SHAPES:
        scrap = regex.sub(pattern, mark, scrap)
    return scrap
