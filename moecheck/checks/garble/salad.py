"""Words with no grammar, and pieces of words glued together."""

from collections.abc import Iterator, Sequence

import regex

from .grammar import breaks_grammar
from .passage import WORD, Passage, windows
from .soup import count_mismatched_brackets

_FUNCTION_WORDS = frozenset(
    WORD.findall(
        "the a an its their our your my of to in for with from at by into on between during without and or but because "
        "than is are was were has had been would should could he she we they i it you that this as be not if have can "
        "will do no all which when his her me so "
        # Enough of other languages in Latin letters that their sentences are not taken for English without grammar.
        "de la le les el los en et y e o que un una di il che per der die das und ist zu mit den von het een van och "
        "att og er som ja ei oli se je na nie w z ve bir bu yang dan untuk dengan ya wa kwa ang ng sa est ut ad cum "
        "non da"
    )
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
_NONSENSE_CUE = regex.compile(
    r"nonsense|gibberish|random|passphrase|mnemonic|shuffle|scramble|lorem|cipher|rot-?13|encrypt|surreal|stop ?word"
    r"|reverse|backwards|alphabetical|suffix|preposition|conjunction|pronoun|auxiliar|\barticles\b"
    r"|(?:common|frequent|function) \w{0,9} ?words"
)
_LIST_CUE = regex.compile(
    r"keyword|\btags?\b|\bwords\b|\blist\b|\bcount\b|letters|alphabet|install|command|identifier|\bnames?\b"
)


def find_salad(reply: Passage) -> Iterator[str]:
    if reply.asks_for(_NONSENSE_CUE):
        return
    lines = reply.prose.splitlines()
    # Other languages share some of English's short words, and can go longer without one that is known here.
    slips, bare_words = (3, 12) if _expects_english(reply) else (4, 15)
    # A collapse ends on a mark as often as a line of code does.
    if breaks_grammar("\n".join(line for line in lines if not _is_code(line.rstrip(" ,:;)]"))), slips):
        yield "word-salad"
    if reply.asks_for(_LIST_CUE):  # a list needs no grammar, but that does not excuse wrong grammar
        return
    if _has_fragments(lines) or any(_lacks_grammar(clause, bare_words) for clause in _CLAUSE_BREAK.split(reply.prose)):
        yield "word-salad"


def _expects_english(reply: Passage) -> bool:
    return reply.request.isascii() and reply.asks_for(_ENGLISH_CUE) and not reply.asks_for(_OTHER_LANGUAGE_CUE)


def _lacks_grammar(clause: str, shortest: int) -> bool:
    """Whether a long unpunctuated clause has next to no function words."""
    words = [word for word in clause.split() if len(word) > 1]
    return len(set(words)) >= shortest and any(_lacks_function_words(window) for window in windows(words, 21))


def _lacks_function_words(words: Sequence[str]) -> bool:
    function_words = sum(word.lower() in _FUNCTION_WORDS for word in words)
    return function_words <= len(words) // 21 and sum(map(str.islower, words)) >= len(words) / 2


def _has_fragments(lines: list[str]) -> bool:
    """Whether the text strings together random vocabulary entries, as sampling from flat logits does."""
    prose = [line.split() for line in lines if not _is_code(line)]
    # Healthy text puts its identifiers on short lines: lists, paths, statements.
    chunks = [chunk for line in prose if len(line) >= 4 for chunk in line]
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
