"""Salad in Chinese, which has no spaces, but has particles and commas, and keeps to one form of its characters."""

from collections import Counter
from collections.abc import Iterator
from functools import cache, partial

import regex

from .passage import Passage, peak

_TOKEN = regex.compile(r" ?(?:\p{Han}|\p{Latin}[\p{Latin}\d_.]*+|\d++)|.", regex.S)
_HAN = regex.compile(r"\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_PARTICLES = frozenset(
    "的了是在和与與或及把被将將对對从從为為以用到给給而但就都也不没沒有这這那其之个個中里后後时時并並再于於"
    "如若则則要可会會能应應得所等我你他它们們由使过過"
)
# The end of a word with no start, or a word of a third language.
_FRAGMENT = regex.compile(
    r"[aiu]?tion|ment|ness|ing(?:ly)?$|ous|[ai]b[il][el]|ity|i[sz][ea]|ifi|a?tive|[ae]nce|.*[à-ɏ]"
)
_RARITY_CUE = regex.compile(r"文言|繁[体體]|随机|生僻|traditional|classical|radical|stroke")
_LIST_CUE = regex.compile(r"列[出举舉]|关键词|成语|[诗詩联聯]|poem|\blist\b")


def find_chinese_salad(reply: Passage) -> Iterator[str]:
    characters = _HAN.findall(reply.unfenced)
    if len(characters) <= 10 * len(_KANA.findall(reply.unfenced)) or reply.asks_for(_RARITY_CUE):
        return
    forms = Counter(map(_form, characters))
    other_form = "traditional" if forms["simplified"] >= forms["traditional"] else "simplified"
    weights = {"rare": 3, other_form: 11, "plain": 0 if reply.asks_for(_LIST_CUE) else 0.8}
    if peak(_TOKEN.findall(reply.unfenced), partial(_weigh, weights)) >= 24:
        yield "mixed-scripts"


def _weigh(weights: dict[str, float], before: str, token: str) -> float:
    spaced, before, token = token[0] == " ", before.strip(), token.strip()
    if _HAN.match(token):
        if spaced and _HAN.match(before):
            return 8 if {before, token} & _PARTICLES else 2 * weights["plain"]
        if token in _PARTICLES and not spaced:
            return 1 if before in _PARTICLES else -4
        stutter = 5 if token == before and weights["plain"] else 0
        return stutter + weights.get(_form(token), weights["plain"])
    if _FRAGMENT.match(token):
        return 10
    if token[:1].islower():  # a term follows a verb or a particle, and a stray piece follows anything
        return 4 if _HAN.match(before) and before not in _PARTICLES else 0
    return 0 if token[:1].isalnum() else -10


@cache
def _form(character: str) -> str:
    """Each of these encodings puts its everyday characters first, which gives a frequency table for free."""
    simplified, traditional = character.encode("gb2312", "ignore"), character.encode("big5", "ignore")
    if not (b"" < simplified < b"\xd8" or b"" < traditional < b"\xc7"):
        return "rare"
    if simplified and traditional:
        return "shared"
    return "simplified" if simplified else "traditional"
