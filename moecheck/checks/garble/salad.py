"""Words in no order, and pieces of words, in Latin letters."""

from collections.abc import Iterator

import regex

from .passage import Passage, peak

_WORD_CLASSES = {
    "the": "the an its their our your my every whose",
    "a": "a",
    "of": "of with from into at onto upon toward towards among during despite amid beside than",
    "in": "to in for by on between without within against across under beneath behind through beyond",
    "and": "and or but nor",
    "if": "if unless whether although because whereas",
    "is": "is are was were has had does did shall would should could must",
    "be": "be been have not",
    "he": "he she we they",
    "him": "him them me us",
    "it": "it you that this these those there which whom who what when where as",
    ".": ". , ; ! ? )",
    "-ness": "tion ation ment ness ing ingly edly ible ably ity ities ously ally ized ated ers ful ed ly ous",
}
_CLASS = {word: name for name, words in _WORD_CLASSES.items() for word in words.split()}
# By word class, what English puts next: never, seldom, only in a clause that is turned round, and often.
_FOLLOWERS = {
    "the": ("the a of in and if is be he him it .", "", "", ""),
    "a": ("", "the a of in if be he it", "is and", ""),
    "of": ("he be", "of in", "and if is .", "the a him it"),
    "in": ("", "of in he", "and if is .", "the a him it be"),
    "and": ("and", "him .", "of", ""),
    "if": ("is be", "of and if him .", "in", "he it"),
    "is": ("", "of is him", "and he if", "be"),
    "be": ("", "of is he", "and if", ""),
    "he": ("the a of in he him", "if it .", "and", "is"),
    "it": ("", "", "of", "is he"),
    ".": ("", ".", "", "he it"),
}
_PAIR_WEIGHTS = {
    (left, right): weight
    for left, followers in _FOLLOWERS.items()
    for weight, rights in zip((1.7, 1.2, 0.5, -0.4), followers, strict=True)
    for right in rights.split()
}
_IDIOMS = regex.compile(r"because of|\w+ (?:or|at|had)|than (?:in|to|for|by|on|s?he|we|they)|\) .|(?:doe|ha|i|wa)s is")
# A doubled word, the wrong article, a modal before an inflected word, and a sentence that starts inside another.
_MISFIT = regex.compile(
    r"([a-z]{2,}+) \1$|an [bcdfgjklmnpqrstvwy][aeiourl][a-z]{2}"
    r"|(?:shall|would|should|could|must) \w{3,20}(?:[^e]ed|ing|tion)$|[a-z]++ (?:The|This|We|It|In|However)$"
)
# More of English, and enough of other languages in Latin letters that their sentences are not taken for salad.
_OTHER_FUNCTION_WORD = regex.compile(
    r"i|will|can|do|no|all|his|her|so|de|la|les?|el|los|en|et|y|e|o|que|una?|di|il|che|per|der|die|das|und|ist|zu|mit|den"
    r"|von|het|een|van|och|att|og|er|som|ja|ei|oli|se|je|na|nie|w|z|ve|bir|bu|yang|dan|untuk|dengan|ya|wa|kwa|ang|ng|sa"
    r"|est|ut|ad|cum|non|da|\n|.*:"
)
_TOKEN = regex.compile(r"[\w.]{1,4}\.(?=[,;:])|[^\s.,;!?]++(?:[.,;!?]++[^\s.,;!?]++)*+|\.\w++|\.{3,}+|\S|\n")
# Pieces joined as no language or naming convention joins them, and letters with no vowel.
_SPLICED = regex.compile(
    r"^\p{Ll}{2,}+\p{Lu}{3,}+\p{Ll}{3}|\p{Ll}{2}[;,)\]}]\p{Ll}{2}|^[)\]}]|\W[;,]\w|^[b-df-hj-np-tv-xz]{4,}+$"
)
_IDENTIFIER = regex.compile(r"\p{Ll}\p{Lu}|\p{Lu}{2}\p{Ll}{2}|\p{Ll}[_\\@#$^~|<>{}\[\]*]\p{L}|^[_.]\p{L}|\p{Ll}{17}")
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
    tokens = _TOKEN.findall(reply.prose)
    # A list needs no grammar, but that does not excuse wrong grammar.
    if peak(tokens, _weigh_order) >= 3 or not reply.asks_for(_LIST_CUE) and peak(tokens, _weigh_word) >= 14:
        yield "word-salad"


def _weigh_order(before: str, token: str) -> float:
    """One slip of grammar proves nothing, but random words make several in a sentence, and few usual pairs."""
    left, right = _CLASS.get(before.lower() if len(before) > 1 else before, ""), _CLASS.get(token, "")
    if _IDIOMS.fullmatch(f"{before} {token}"):
        return 0
    if right == "-ness" or _MISFIT.match(f"{before} {token}"):
        return 1.2
    if _OTHER_FUNCTION_WORD.fullmatch(token):
        return -0.4
    return _PAIR_WEIGHTS.get((left, right), -0.03)


def _weigh_word(before: str, token: str) -> float:
    """Sampling from flat logits strings together vocabulary entries, with no function words or commas between."""
    if token.lower() in _CLASS or _OTHER_FUNCTION_WORD.fullmatch(token.lower()):
        return -5
    if max(token) > "\u02ff":  # the function words of other scripts are not known here
        return -4
    if _SPLICED.search(token):
        return 5
    if _IDENTIFIER.search(token):
        return 3
    if not token.isascii():
        return -1
    return 1 if token.isalpha() and token.islower() else 0.2
