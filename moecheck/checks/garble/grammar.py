"""Slips that English prose seldom makes. One proves nothing, but random words make several in a sentence."""

from collections import deque

import regex

_DETERMINER = "(?:the|an|its|their|our|your|my|every)"
_NEEDS_OBJECT = "(?:of|with|from|into|at|onto|upon|towards?|among|during|despite|amid|beside)"
_PREPOSITION = (
    f"(?:{_NEEDS_OBJECT}|to|in|for|by|on|between|without|within|against|across|under|beneath|behind|through|beyond)"
)
_SUBORDINATOR = "(?:if|unless|whether|although|because|whereas)"
_CONJUNCTION = "(?:and|or|but|nor|than)"
_BE = "(?:is|are|was|were)"
_MODAL = "(?:shall|would|should|could|must|does|did)"
_VERB = f"(?:{_BE}|{_MODAL}|has|have|had|been)"
_SUBJECT = "(?:he|she|we|they)"
_OBJECT = "(?:him|them|me|us)"
_RELATIVE = "(?:whose|which|whom|who)"
_ADJECTIVE = "[a-z]{3,12}(?:ous|ful|ular|ible|less|ical)(?<!handful|variable|mouthful|spoonful)"
_ADVERB = "[a-z]{2,12}(?:[cdghkmnrstvw]|[^p]e|[au]l)ly"
_STOP = "(?<=[a-z] ?)[.!?](?!\\S)"
_PAUSE = "(?<=[a-z] ?)[.,;!?](?!\\S)"


def _pair(left: str, right: str) -> str:
    """Consumes only the left word, so that the right one can start another slip."""
    return rf"(?:{left})\b ?(?=(?P<next>{right})(?![\w'’/(=-]))"


_IMPOSSIBLE = (
    _pair(
        f"{_DETERMINER}|whose",
        f"{_DETERMINER}|a|{_PREPOSITION}|{_CONJUNCTION}|{_VERB}|{_SUBJECT}|{_OBJECT}|{_RELATIVE}|{_SUBORDINATOR}"
        f"|it|you|that|this|these|those|when|where|there|as|{_PAUSE}",
    ),
    _pair(_NEEDS_OBJECT, f"of|with|into|onto|at|to|but|than|unless|although|whereas|{_VERB}|{_SUBJECT}"),
    _pair(f"{_CONJUNCTION}|{_SUBORDINATOR}", f"{_CONJUNCTION}(?<!whether or|than or)|{_STOP}"),
    _pair(_SUBORDINATOR, "(?<!because )of|been|whom"),
    _pair(_SUBJECT, f"{_DETERMINER}|{_SUBJECT}|{_OBJECT}|{_NEEDS_OBJECT}|whose|than"),
    _pair(_BE, f"are|was|were|has|been|{_MODAL}"),
    _pair(_MODAL, f"{_BE}|has|been|of|into|onto|than|whose|{_MODAL}"),
    _pair("to|very", f"{_BE}|has|been|{_MODAL}|{_SUBJECT}|of|than"),
    # The end of a word with no start.
    r"(?:[aiu]?tions?|ments?|ness|ing(?:ly|s)?|edly|ible|[ai]bly|ities|ity|ously|ally|ized|ated|ers|ful)(?![\w'’/(=-])",
)
_UNLIKELY = (
    # "a" is also a variable, and a preposition in other languages.
    _pair("a", f"a|{_DETERMINER}|{_PREPOSITION}|{_VERB}|{_SUBJECT}|{_RELATIVE}|{_SUBORDINATOR}|but|than"),
    _pair(_PREPOSITION, f"{_VERB}|{_SUBJECT}|{_NEEDS_OBJECT}|by|but|than|{_SUBORDINATOR}"),
    _pair(_NEEDS_OBJECT, f"{_PREPOSITION}|and|or|if|{_PAUSE}"),
    _pair(f"{_SUBORDINATOR}|than", f"{_VERB}|into|onto|towards?|whose|{_SUBORDINATOR}|{_OBJECT}|{_PAUSE}"),
    _pair(_RELATIVE, f"of|{_RELATIVE}|{_CONJUNCTION}|been"),
    _pair(_SUBJECT, f"{_PREPOSITION}|{_SUBORDINATOR}|a|or|but|been|{_PAUSE}"),
    _pair(f"{_VERB}|having", f"of|than|onto|whose|whom|unless|although|{_OBJECT}(?<={_BE} \\w+)"),
    _pair("we|they", "is|was|has|does"),
    _pair("he|she|it", "are"),
    _pair("shall|would|should|could|must", f"{_PREPOSITION}|[a-z]{{3,12}}(?:[^e]ed|ing|tion)"),
    _pair(f"(?:{_DETERMINER}|a) (?:{_ADJECTIVE}|{_ADVERB})", f"{_NEEDS_OBJECT}|{_VERB}|{_DETERMINER}"),
    _pair(f"(?:{_BE}|{_PREPOSITION}|{_DETERMINER}) {_ADVERB}", _STOP),
    # The wrong article counts once however often it comes, because other languages have these words too.
    r"an (?=[bcdfgjklmnpqrstvwy][aeiourl][a-z]{2})|a (?=(?!one|once|eu)[aeio][a-z]{3})",
    r"(?P<word>[a-z]{2,12}+) (?=(?P=word)\s)",
    # Words that lean on an earlier one.
    r"been\b(?<!(?:ha(?:s|d|ve|ving)|['’](?:s|d|ve))\b[^.]{0,60})",
    r"than\b(?<!(?:er|more|less|worse|else|different|differently|otherwise)\b[^.]{0,120})",
)
# Marks that prose does not put together or leave adrift.
_DEBRIS = r"[,;][,;.:](?![.\w])|(?<!\b\w{1,3}|\.)\.[;:,]|\)\(|\( ?[,;]|(?<!\S)[,;_)\]](?!\S)|(?<!\S)[,;](?=\w)"
_SLIP = regex.compile(
    rf"(?<!\S)(?=[a-z])(?:(?P<impossible>{'|'.join(_IMPOSSIBLE)})|{'|'.join(_UNLIKELY)})|(?=[,;._()\]])(?:{_DEBRIS})"
)
_SENTENCE_START = regex.compile(r"(?<=(?:^|[.!?] ))[A-Z](?=[a-z]{1,12} [a-z])", regex.M)
_SPAN = 130


def breaks_grammar(text: str, limit: int) -> bool:
    """Whether `limit` different slips crowd into a short span. An impossible one counts double."""
    recent: deque[regex.Match[str]] = deque()
    for slip in _SLIP.finditer(_SENTENCE_START.sub(lambda match: match[0].lower(), text)):
        recent.append(slip)
        while recent[0].start() < slip.start() - _SPAN:
            recent.popleft()
        weights = {(seen[0], seen["next"]): 2 if seen["impossible"] else 1 for seen in recent}
        if sum(weights.values()) >= limit:
            return True
    return False
