"""Writing systems that neither the prompt nor the reply's own language accounts for."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import regex

from .passage import CJK, FENCE, MASK, Passage

_NAMES = ("Latin", "Greek", "Cyrillic", "Arabic", "Hebrew", "Hangul", "Thai", "Devanagari", "Bengali", "Tamil")
_SETS = {name: rf"\p{{{name}}}" for name in _NAMES} | {"CJK": CJK}
_LETTERS = {name: rf"[[{one}]&&\p{{L}}]" for name, one in _SETS.items()}
_LETTERS["Other"] = rf"[\p{{L}}--[{''.join(_SETS.values())}\p{{Common}}]]"
# Words of one script, with the spaces and commas between them.
_PHRASE = regex.compile(
    "|".join(rf"(?P<{name}>{one}(?:[ ,，、]{{0,2}}+{one}|\p{{M}})*+)" for name, one in _LETTERS.items()), regex.V1
)
_DENSE = {"CJK", "Hangul"}  # one character says as much as several letters
_IDENTIFIER = regex.compile(r"(?a)\b\w*?(?:_|[A-Za-z][A-Z])\w*+|--?[a-z]++")  # says nothing of the reply's language
_LANGUAGE_CUE = regex.compile(
    r"(?i)transl[ai]t|languages|(?:each|native|original|own|local) (?:lang|script|spell|name)|scripts|writing system"
    r"|lingual|alphabet|unicode|\bcjk|i18n|\blocal(?:es?|s|i[sz])|etymolog|\bwords? for|the word\b|d the world|\bfont"
    r"|pinyin|kanji|[ai]gana|katakana|\bchin(?:es|ois|o\b)|mandarin|cantonese|jap[ao]n[ae]|[ck]or[eé][ae]n|hangul"
    r"|russ[ieo]|\bruso|ukrainian|cyrillic|greek|[aá]rab[ie]|persian|farsi|urdu|hebrew|hindi|sanskrit|bengali|tamil"
    r"|\bthai\b|tibetan|amharic|georgian|armenian|翻[译譯訳]|[俄韩韓日腊伯种種][语語文]|[ア-ン]語|번역"
    r"|перев[ое]д|язык|tradu[ciz]|übersetz|\bspell(?:ed|t|ing)?\b|(?:how|what) do [\w ]{1,30} (?:say|call)\b"
)
_GLOSS = regex.compile(r"(?i)\b(?:word|character|symbol|term|phrase|mean|called|name|known|written|say|said|read|show)")
# These read a phrase's surroundings, with NUL in its place. A writer puts quotes, brackets, a label or a list's marks
# around a foreign word, or the name that it spells before it.
_OPENED = regex.compile(
    r"(?:[(\[\"'“‘«「『（《*|:：<>/#—–→\n-] *+|(?:\P{ASCII}[.,!?]|[，、！？。\p{So}]|[Hh]ello[,!]?) ?)\0"
    r"|[a-z,] [A-Z][a-z]++ \0|[A-Z][a-z]++ \0(?! [a-z])|, \0(?:[,.]| and | or )"
)
_CLOSED = regex.compile(r"\0[.!?。！？]?(?: ?[)\]\"'”’»」』）》*|:<>（—–→]| [(=-] ?\p{L}| (?:in|for) )")
_GLUED = regex.compile(r"(?<![\\%])[\p{L}\d_]\0|\0[\p{L}\d_]")
# A Latin piece inside a word of a script that resembles Latin. Endings on a Latin term, as in "Dockerе", are usual.
_SPLICE = regex.compile(r"[\p{Cyrillic}\p{Greek}]{2}[a-z]{2}|(?<![\w\\%])[a-z]{2,20}+\p{Cyrillic}{1,20}+[a-z]")
# Where code holds text: strings, comments and markup.
_CODE_TEXT = regex.compile(
    r'""".*?(?:"""|\Z)|\'\'\'.*?(?:\'\'\'|\Z)|/\*.*?(?:\*/|\Z)|<!--.*?(?:-->|\Z)|`[^`]*+`'
    r"|\"(?:\\.|[^\"\n])*+\"?|'(?:\\.|[^'\n])*+'?|(?:(?<!\S)(?:#(?![a-z])|-- |(?:--|[%;*]) ?(?=\P{ASCII}))|//)[^\n]*+"
    r"|(?<=[\w\"/]>)[^<>;]*+(?=<|\Z)|<\P{ASCII}[^<>\n]{0,30}+>",
    regex.S | regex.M,
)
# Fences in which bare words of any language are at home.
_FREE_TEXT = regex.compile(r"|te?xt|plain\w*|markdown|md|mermaid|(?:la)?tex|csv|diff|log|ya?ml|ini|sql|(?:ba)?sh|shell")

Phrase = regex.Match[str]


def find_foreign_scripts(reply: Passage) -> Iterator[str]:
    if reply.plain.isascii():
        return
    expected = _expected_scripts(reply)
    phrases = _phrases(reply.unfenced)
    strays = sum(_is_stray(phrase) for phrase in phrases if phrase.lastgroup not in expected)
    strays += len(_SPLICE.findall(reply.prose))
    strays += sum(_count_strays_in_code(fence, expected, reply.request) for fence in FENCE.finditer(reply.plain))
    # Even a reply about languages does not join several pairs of scripts into words, unless its own has no spaces.
    joins = {frozenset((a.lastgroup, b.lastgroup)) for a, b in pairwise(phrases) if a.end() == b.start()}
    if regex.search(f"[{CJK}]", reply.request) and reply.asks_for(_LANGUAGE_CUE):
        joins = {pair for pair in joins if "CJK" not in pair}
    if strays >= 3 or len(joins) >= 3:
        yield "mixed-scripts"
    elif strays:
        yield "stray-token"


def _phrases(text: str) -> list[Phrase]:
    """Return the runs of words in one script, but for short ones in Greek, which are mathematics."""
    phrases = _PHRASE.finditer(text)
    return [phrase for phrase in phrases if phrase.lastgroup != "Greek" or max(map(len, phrase[0].split())) > 3]


def _expected_scripts(reply: Passage) -> set[str | None]:
    if reply.asks_for(_LANGUAGE_CUE) or _LANGUAGE_CUE.search(reply.prose):
        return set(_LETTERS)
    sizes: Counter[str | None] = Counter()
    for phrase in _phrases(reply.unfenced if reply.prompt else _IDENTIFIER.sub("", reply.plain)):
        sizes[phrase.lastgroup] += len(phrase[0]) * (4 if phrase.lastgroup in _DENSE else 1)
    own = {script for script, size in sizes.items() if size >= 0.45 * sizes.total()}
    foreign_lines = "\n".join(line for line in reply.prompt.split("\n") if not line.isascii())
    expected = {"Latin", *own, *(phrase.lastgroup for phrase in _phrases(foreign_lines))}
    return expected | {"CJK"} if "Hangul" in expected else expected


def _around(phrase: Phrase) -> str:
    start, end = phrase.span()
    return f"{phrase.string[max(0, start - 30) : start] or '>'}\0{phrase.string[end : end + 20]}"


def _is_stray(phrase: Phrase, in_code: bool = False) -> bool:
    """Whether a foreign phrase is dropped into the text, where a writer would quote, gloss or list it."""
    around = _around(phrase)
    opened, closed = _OPENED.search(around), _CLOSED.search(around)
    presented = opened and (closed or around.endswith("\0")) if in_code else opened or closed or _GLOSS.search(around)
    return bool(_GLUED.search(around)) or not presented


def _count_strays_in_code(fence: regex.Match[str], expected: set[str | None], request: str) -> int:
    """Strings and comments are judged as prose. Outside them, a foreign word must be a name that is used again."""
    code = fence["code"]
    in_text = [phrase for text in _CODE_TEXT.findall(code) for phrase in _phrases(text)]
    strays = sum(_is_stray(phrase, in_code=True) for phrase in in_text if phrase.lastgroup not in expected)
    bare = [phrase for phrase in _phrases(_CODE_TEXT.sub(MASK, code)) if phrase.lastgroup != "Latin"]
    if _FREE_TEXT.fullmatch((fence["language"] or "").lower()):
        return strays + sum(phrase.lastgroup not in expected for phrase in bare)
    uses = Counter(phrase[0] for phrase in bare if not _GLUED.search(_around(phrase)))
    unnamed = max(uses.values(), default=0) < 2 and (len(bare) == 1 or uses.total() < len(bare))
    return strays + sum(phrase.lastgroup not in expected or unnamed and phrase[0] not in request for phrase in bare)
