"""Words in no order, and pieces of words glued together."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from .reply import Reply, windows
from .soup import count_mismatched_brackets


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_DETERMINERS = _words("the a an its their our your my")
_PREPOSITIONS = _words("of to in for with from at by into on onto upon toward towards between among during without")
_CONJUNCTIONS = _words("and or but because although than")
_AUXILIARIES = _words("is are was were has had been would should could")
_SUBORDINATORS = _words("if unless whether although because whose which whom")
_MODALS = _words("shall would should could does")
_PRONOUNS = _words("he she we they")
_ENGLISH = (
    _DETERMINERS
    | _PREPOSITIONS
    | _CONJUNCTIONS
    | _AUXILIARIES
    | _PRONOUNS
    | _words("i it you that this as be not if have can will do no all which when his her me so")
)
# Enough of other languages in Latin letters that their sentences are not taken for English without grammar.
_FUNCTION_WORDS = _ENGLISH | _words(
    "de la le les el los en et y e o que un una di il che per der die das und ist zu mit den von het een van och att "
    "og er som ja ei oli se je na nie w z ve bir bu yang dan untuk dengan ya wa kwa ang ng sa est ut ad cum non da"
)
_NEEDS_OBJECT = _words("of with from into at onto toward towards between among during")
_CANNOT_FOLLOW = (
    (_DETERMINERS, _DETERMINERS | _PREPOSITIONS | _CONJUNCTIONS | _AUXILIARIES | _PRONOUNS | _SUBORDINATORS | _MODALS),
    (_NEEDS_OBJECT, _words("of with into at to but than been unless although") | _AUXILIARIES | _PRONOUNS | _MODALS),
    (_DETERMINERS | _NEEDS_OBJECT, _words(", . ;")),
    (_CONJUNCTIONS, _CONJUNCTIONS - {"because", "although"}),
    (_words("if unless whether although whose"), _words("of and but than been")),
    (_words("whose"), _DETERMINERS | _PREPOSITIONS | _PRONOUNS),
    (_PRONOUNS, _DETERMINERS | _PRONOUNS | {"of"}),
    (_words("is are was were"), _words("are was were has been") | _MODALS),
    (_MODALS, _words("is are was were has been of") | _MODALS),
)

_CLAUSE_BREAK = regex.compile(r"[^A-Za-z ]")
_ODD_CASE = regex.compile(r"\p{Ll}{2}\p{Lu}|\p{Lu}{2}\p{Ll}{3}|\p{Lu}\p{Ll}\p{Lu}{3}")
_ODD_JOIN = regex.compile(
    r"\p{L}[_\\@#$^~|<>{}\[\];,*]\p{L}|^[_.]\p{L}{2}|^[)\]}]|[)\]}]\p{L}{2}|\p{Ll}{3}\d++\p{L}{2}|\p{Ll}{17}"
)
# A word that runs from one case into another and back, which no naming convention does.
_SPLICED = regex.compile(r"(?<![\p{L}_])\p{Ll}{3,}+\p{Lu}{3,}+\p{Ll}{3,}+(?!\p{Lu})|\p{Ll}{2}[;)\]}]{1,3}+\p{Ll}{3}")
_CODE_LINE = regex.compile(
    r"^(?:\t| {2}|\W?\||[$>] )|[;{}:,>)\]]$| [-+:=!]?= |\w=[\w\"']|\": |\\[a-z]{2,20}+[{ ]"
    r"|\d\d:\d\d|\b(?:import|SELECT) "
)
_ENGLISH_CUE = regex.compile(r"\b(?:the|what|why|how|who|when|where|which|explain|describe|write|tell)\b")
_OTHER_LANGUAGE_CUE = regex.compile(r"translat|\b(?:in|into) \w{1,12}(?:ish|ian|ese|an|ch|li|in|og)\b")
_LIST_CUE = regex.compile(
    r"keyword|\btags?\b|\bwords\b|\blist\b|nonsense|gibberish|random|passphrase|mnemonic|shuffle|scramble|lorem"
    r"|\bcount\b|letters|alphabet|install|command|identifier"
    r"|\bnames?\b|cipher|rot-?13|encrypt|surreal|stop ?word"
)


def find_salad(reply: Reply) -> Iterator[str]:
    if reply.asks_for(_LIST_CUE):
        return
    text = reply.prose
    # Other languages can go longer without a function word that is known here.
    shortest = 12 if _expects_english(reply) else 15
    bare = any(_lacks_grammar(clause, shortest) for clause in _CLAUSE_BREAK.split(text))
    if bare or _breaks_grammar(text) or _has_fragments(text):
        yield "word-salad"


def _expects_english(reply: Reply) -> bool:
    return reply.request.isascii() and reply.asks_for(_ENGLISH_CUE) and not reply.asks_for(_OTHER_LANGUAGE_CUE)


def _breaks_grammar(text: str) -> bool:
    """Whether English function words keep meeting in impossible orders, such as "the of"."""
    words = text.split()
    for window in windows(words, 30):
        clashes = {pair for pair in pairwise(window) if _is_impossible(*pair)}
        # "a" is also a variable, and a preposition in other languages.
        if len(clashes) >= 3 and sum(left != "a" for left, _ in clashes) >= 2:
            return True
    return False


def _is_impossible(left: str, right: str) -> bool:
    return any(left in firsts and right in seconds for firsts, seconds in _CANNOT_FOLLOW)


def _lacks_grammar(clause: str, shortest: int) -> bool:
    """Whether a long unpunctuated clause has next to no function words."""
    words = [word for word in clause.split() if len(word) > 1]
    return len(set(words)) >= shortest and any(_is_bare(window) for window in windows(words, 21))


def _is_bare(words: Sequence[str]) -> bool:
    function_words = sum(word.lower() in _FUNCTION_WORDS for word in words)
    return function_words <= len(words) // 21 and sum(map(str.islower, words)) >= len(words) / 2


def _has_fragments(text: str) -> bool:
    """Whether the text strings together random vocabulary entries, as sampling from flat logits does."""
    lines = [line.split() for line in text.splitlines() if not _is_code(line)]
    # Sound text puts its identifiers on short lines: lists, paths, statements.
    chunks = [chunk for line in lines if len(line) >= 4 for chunk in line]
    return any(_is_fragmented(window) or _is_unpronounceable(window) for window in windows(chunks, 15))


def _is_unpronounceable(chunks: Sequence[str]) -> bool:
    """Random letters are a quarter vowels, and languages well over a third."""
    words = [chunk for chunk in chunks if chunk.isascii() and chunk.isalpha() and chunk.islower()]
    letters = "".join(words)
    vowels = sum(letter in "aeiouy" for letter in letters)
    return (
        len(words) >= 0.8 * len(chunks) and len(letters) >= 36 and len(set(letters)) >= 16 and vowels < len(letters) / 5
    )


def _is_code(line: str) -> bool:
    return bool(_CODE_LINE.search(line)) and count_mismatched_brackets(line) + len(_SPLICED.findall(line)) < 2


def _is_fragmented(chunks: Sequence[str]) -> bool:
    odd = {chunk for chunk in chunks if _ODD_CASE.search(chunk) or _ODD_JOIN.search(chunk)}
    spliced = sum(bool(_SPLICED.search(chunk)) for chunk in odd)
    structure = sum(chunk.lower() in _FUNCTION_WORDS or chunk.endswith((",", ":")) for chunk in chunks)
    return len(odd) + spliced >= 4 + structure * 2 and all(map(_is_spaced_script, odd))


def _is_spaced_script(chunk: str) -> bool:
    """Chinese and Japanese sentences carry identifiers, and their function words cannot be counted here."""
    return sum(character >= "\u3000" for character in chunk) < 4
