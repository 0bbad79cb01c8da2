"""Marks and digits with no structure. Tables, formulas and code have as few words, but keep to a grammar."""

from collections.abc import Iterator

import regex

from .passage import MASK, OPENERS, Passage, count_mismatched_brackets, is_tangled, windows, without_free_brackets

# Three letters make a word, unless they are capitals that cannot be spoken.
_WORD = regex.compile(
    rf"(?<!\p{{L}})(?=\p{{L}}*?\p{{Ll}}|[A-Z]{{0,3}}[AEIOU][A-Z]{{2}})\p{{L}}{{3,}}+|[\p{{Lo}}{MASK}]"
)
_MARKUP = regex.compile(
    r"\*\*++|~~|^#++ |\.\.\.|\(\?[:=!]|(?<=[-+*/=:] )\.\d|(?<!\S)[:;]['-]?[()DP](?!\S)|(?<=\d)!", regex.M
)
# Neighbours that neither prose, arithmetic nor common code puts together.
_CLASH = regex.compile(
    r"[,;] ?[,;.:!?]|[.:!?] [,;.:!?]|[.:!?][;]|[.!?]:|:[,.!?]|[(\[{] ?[,;%]|[-+=/&@#^] ?[,;)}]|[@#$%^&~] ?[@#%^&*!~]"
    r"|[-+*/=<] [*/=%^]|[*/=<] >|[=*/] [.,;]|[<=]\*|=\. |[，。、；：！？] ?[，。、；：,.;]"
)
_MARK = regex.compile(r"[!-/:-@\[-`{-~，。、；：！？（）]")
_NUMBER = regex.compile(r"(?:(?<!\S)[-+$#])?\d++(?:[.,:/-]\d++)*+%?")
_ADRIFT = regex.compile(r"\s[,;]|\s\.(?!\.)|\s[):/]\s|[,;:-][.,;:]|(?<![\d.,:/-])0\d++(?= \d )")
_STREAM = regex.compile(r"\d++(?: \d++){10,}+|\d(?:[\d.]| (?<!, )){29,}+")
_ONLY_PUNCTUATION = regex.compile(r"(?!(?:\[\]|\{\}|\(\))$)[\p{P}|`^~\s]{1,7}+")
SYMBOL_CUE = regex.compile(
    r"regex|regular expression|正则|ascii|brainf|morse|password|punctuation|symbol|operator|character|emoticon|kaomoji"
    r"|\b(?:perl|sed|awk|apl|sign|draw|art|face|smiley|emoji|shrug|swear|censor|keyboard)\b|bracket|parenthes"
)
# A prompt with none of these calls for words.
NOTATION_CUE = regex.compile(
    r"[\d=+*/\\(\[{<`$数數π]|code|program|function|script|bash|shell|pattern|match|syntax|formula|equation|express"
    r"|latex|json|number|digit|decimal|binary|prime|sequence|fibonacci|count|matri[xc]|table|csv|array|vector|phone"
    r"|coordinate|sudoku|factorial|random|hex|dump|十六|letter|spell|cipher|grade|chord|answers|example|which"
    r"|sample|generat|\b(?:pi|dates?|list|data|values?|ip|times?|scores?|years?|keys?|moves?|notes?|some|dna|scramble)\b"
)


def find_soup(reply: Passage) -> Iterator[str]:
    stretches = [stretch.strip() for stretch in _WORD.split(reply.prose)]
    wants_words = bool(reply.prompt) and not reply.asks_for(NOTATION_CUE)
    allows_marks = reply.asks_for(SYMBOL_CUE)
    for index, stretch in enumerate(stretches):
        if len(stretch) < 8:
            continue
        # A collapse runs to the end, so less evidence is enough there, and less still where words were called for.
        doubt = 0 if index < len(stretches) - 1 else 1 + wants_words + (wants_words and index <= 1)
        if not allows_marks and _count_mark_faults(stretch) + min(doubt, 2) >= 4:
            yield "punctuation-soup"
        if _count_number_faults(stretch) + doubt >= 6:
            yield "digit-soup"
    if allows_marks:
        return
    # Code that has lost its syntax. One slip can upset every later bracket, so the spans are short.
    code = without_free_brackets(reply.plain)
    if any(is_tangled(code[span]) and len(set(_CLASH.findall(code[span]))) >= 2 for span in windows(len(code), 150)):
        yield "punctuation-soup"
    text = reply.text.strip()
    if _ONLY_PUNCTUATION.fullmatch(text) and not any(OPENERS.get(mark, MASK) in reply.request for mark in text):
        yield "stray-token"


def _count_mark_faults(stretch: str) -> int:
    bare = without_free_brackets(_MARKUP.sub("x", stretch))
    marks = _MARK.findall(bare)
    if len(marks) < max(6, 0.2 * len(bare)) or len(set(marks)) < 4:
        return 0
    varied = len(set(marks)) >= max(7, min(12, len(marks) / 2))  # a notation reuses its marks
    faults = len(set(_CLASH.findall(bare, overlapped=True))) + min(2, count_mismatched_brackets(bare))
    return faults + (varied and faults >= 2) + 2 * (len(set(marks)) >= 10 and " " not in bare)


def _count_number_faults(stretch: str) -> int:
    """Data keeps to a few separators and writes its numbers properly. Soup sets them side by side, marks adrift."""
    gaps = _NUMBER.split(stretch)[1:-1]
    if any(mark in stretch for mark in "=|\\") or sum(map(str.isalpha, stretch)) > len(stretch) / 10:
        return 0
    slips = len(_ADRIFT.findall(stretch))
    if len(gaps) >= 6 and slips:
        return min(slips, 4) + min(sum(map(str.isspace, gaps)), 2) + (len({gap.strip() for gap in gaps}) >= 4)
    return 4 if _STREAM.fullmatch(stretch) else 0
