"""The replies that no healthy model writes. One of them fails a run, so these rules are far narrower than `detect`."""

from collections.abc import Collection

import regex

from .artifacts import find_artifacts
from .loops import _is_requested, find_loops
from .passage import CJK, Passage
from .repeats import Repeat
from .soup import NOTATION_CUE

# NaN logits choose token 0, which is one of these or a control token.
_TOKEN_ZERO = regex.compile(r"[!\x00-\x06]")
# Rulers, ellipses, blanks, the lines of tables, bars and emoji.
_DRAWING = regex.compile(r"[[-=_~^*#+/\\.…·•%<>\p{Pd}\p{So}\p{Mn}]--\ufffd]+|[-|:+ ]{2,}", regex.V1)
# Numbers, empty cells, closing brackets and placeholders.
_NOTATION = regex.compile(r"[\d,;.|()\[\]{}\"'`]+|[xX]")
# Laughter and drawn-out words, as in "Nooooo", and the padding of base64.
_DRAWN_OUT = regex.compile(r"(?i)[aeiouhjkmrswyzахㅋㅎㅠー哈呵啊?？！]+")
_ONE_WORD = regex.compile(r"\p{Lu}?\p{Ll}{2,}")
_UNSPACED_PHRASE = regex.compile(r"\p{Lo}.+\p{Lo}|\p{Lo}{2}\P{L}|\P{L}\p{Lo}{2}")
_RUN = regex.compile(r"(.{1,32}?)\1{2,}+", regex.S)

_EXCLAMATION_CUE = regex.compile(r"!|exclam")

# The fewest copies that count. A short reply of golden has 6 tokens, and prefill alone computes the first.
MIN_TOKEN_ZERO_COPIES = 3
MIN_COPIES = 5
MIN_LATER_COPIES = 12
MIN_WORD_COPIES = 16
WIDEST_LINE = 132  # as in the rule for loops
CHARS_SHOWN_BEFORE = 200
# NaN that does not reach the KV cache passes, and the reply goes on. A banner in code has a line of its own.
_WAS_STUCK = regex.compile(rf"\A!{{6}}|\w!{{24}}|!{{{WIDEST_LINE + 1}}}")

_NO_GRAMMAR = {"word-salad", "punctuation-soup", "digit-soup"}
_ALIEN = {"mixed-scripts", "stray-token", "replacement-character", "unprintable"}
_DEBRIS = {
    "unprintable": regex.compile(r"[\x00-\x06\x0e-\x1a]"),
    "replacement-character": regex.compile(r"\ufffd++"),
    "bpe-marker": regex.compile(r"[ĠĊ▁]\p{L}"),
}
# Greek is left out, since formulas fuse it with Latin.
_OTHER_SCRIPTS = (r"\p{Cyrillic}", r"\p{Arabic}", r"\p{Hebrew}", r"\p{Thai}", r"\p{Devanagari}", r"\p{Hangul}", CJK)
_SCRIPTS = [regex.compile(f"[{script}]") for script in (r"\p{Latin}", *_OTHER_SCRIPTS)]
# Two scripts in one word. A reply that quotes several languages sets them apart.
_FUSED = regex.compile(
    "|".join(rf"[{script}][\p{{L}}--[{script}\p{{Lm}}]]|\p{{Latin}}[{script}]" for script in _OTHER_SCRIPTS), regex.V1
)
MIN_DEBRIS = 4
MIN_SCRIPTS = 3
MIN_FUSED = 2


def is_stuck(text: str, prompt: str = "", is_cut_off: bool = False) -> bool:
    """Whether the reply is stuck on one token, and that is no ruler, number or loop of words."""
    reply = Passage(text.strip(), prompt)
    if _WAS_STUCK.search(reply.text) and not reply.asks_for(_EXCLAMATION_CUE):
        return True
    run = _last_run(reply.text)
    if run is None or _is_asked_for(run, reply):
        return False
    if "special-token" in find_artifacts(Passage(run.unit * 3, prompt)):
        return True
    if run.start == 0:
        return _is_stuck_from_the_start(run, reply)
    return _is_stuck_later(run, reply, is_cut_off)


def is_soup(text: str, reasons: Collection[str]) -> bool:
    """Of a greedy reply, with `detect`'s reasons. Each of those has its false alarms, so it takes a second sign."""
    if _NO_GRAMMAR.intersection(reasons) and _ALIEN.intersection(reasons):
        return True
    if any(reason in reasons and len(debris.findall(text)) >= MIN_DEBRIS for reason, debris in _DEBRIS.items()):
        return True
    scripts = sum(bool(script.search(text)) for script in _SCRIPTS)
    return "mixed-scripts" in reasons and scripts >= MIN_SCRIPTS and len(_FUSED.findall(text)) >= MIN_FUSED


def around_collapse(text: str) -> str:
    """A report shows only the start of a text, and a long reply may collapse at its end."""
    start = len(text) - 2 * CHARS_SHOWN_BEFORE
    if match := _WAS_STUCK.search(text):
        start = match.start() - CHARS_SHOWN_BEFORE
    elif run := _last_run(text.rstrip()):
        start = run.start - CHARS_SHOWN_BEFORE
    return f"...{text[start:]}" if start > 0 else text


def _is_asked_for(run: Repeat, reply: Passage) -> bool:
    token = run.unit.strip()
    if token == "!" and not reply.asks_for(_EXCLAMATION_CUE):
        return False
    return token * 4 in reply.prompt or _is_requested(token, run.copies, reply)


def _is_stuck_from_the_start(run: Repeat, reply: Passage) -> bool:
    token = run.unit.strip()
    if _TOKEN_ZERO.fullmatch(token):
        return run.copies >= MIN_TOKEN_ZERO_COPIES
    if _DRAWING.fullmatch(token) or _DRAWING.fullmatch(run.unit):
        return len(run.unit) == 1 and run.copies > WIDEST_LINE
    if _NOTATION.fullmatch(token) and reply.asks_for(NOTATION_CUE):
        return len(token) == 1 and not _is_word(run) and _runs_long(reply)
    if _is_word(run):
        return _is_one_long_stutter(run, reply)
    if len(token) > 1:
        return _runs_long(reply) and not _DRAWN_OUT.fullmatch(token)
    return run.copies >= MIN_COPIES and not reply.request.endswith(token.lower() * 2)


def _is_stuck_later(run: Repeat, reply: Passage, is_cut_off: bool) -> bool:
    token = run.unit.strip()
    if _TOKEN_ZERO.fullmatch(token) and is_cut_off:
        return run.copies >= MIN_COPIES
    if _is_word(run):
        return False
    if len(token) > 1:  # a piece of a word, glued to itself
        return _is_one_long_stutter(run, reply)
    if any(kind.fullmatch(token) for kind in (_DRAWING, _NOTATION, _DRAWN_OUT)):
        return False
    return run.copies >= MIN_LATER_COPIES and _runs_long(reply)


def _is_word(run: Repeat) -> bool:
    """Or several. Healthy small models loop on those."""
    is_set_apart = any(map(str.isspace, run.unit)) and any(map(str.isalnum, run.unit))
    return is_set_apart or bool(_UNSPACED_PHRASE.search(run.unit))


def _is_one_long_stutter(run: Repeat, reply: Passage) -> bool:
    token = run.unit.strip()
    if not _ONE_WORD.fullmatch(token) or _DRAWN_OUT.fullmatch(token):
        return False
    return run.copies >= MIN_WORD_COPIES and _runs_long(reply)


def _runs_long(reply: Passage) -> bool:
    return any(find_loops(reply))


def _last_run(text: str) -> Repeat | None:
    """Return the stretch at the end that is three or more copies of a short unit, with any cut one."""
    match = _RUN.match(text[::-1])
    if match is None:
        return None
    period = len(match[1])
    start = len(text) - match.end()
    while start > 0 and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return Repeat(start, len(text), text[-period:], (len(text) - start) / period)
