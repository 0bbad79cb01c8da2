"""Debris of the tokenizer and the decoder, which healthy text holds only when it talks about them."""

from collections.abc import Iterator

import regex

from .passage import Passage

_SPECIAL_TOKEN = regex.compile(
    r"<[|｜][^\s|｜<>]{1,40}+[|｜]>|\[/?(?:INST|PAD|UNK|CLS|SEP|MASK|BOS|EOS|TOOL_CALLS|gMASK|unused\d{1,4})\]|<</?SYS>>"
    r"|</?s>|<(?:pad|unk|bos|eos|eop|sop|mask|(?:start|end)_of_\w{1,20}+|fim_\w{1,10}+|(?:unused|extra_id_|SPECIAL_)\d{1,5})>"
)
_STRIKETHROUGH = regex.compile(r"<s>[^<\n]{1,80}+</s>(?!<s>)")
_THINK_TAG = regex.compile(r"</?think>")
# Byte-level BPE writes a space as Ġ and a newline as Ċ. Maltese has both letters, but only at the start of a word.
_BPE_MARKER = regex.compile(
    r"(?<=[^\s\p{Lu}\-'\"(])[ĠĊ]|[ĠĊ](?=[a-z]{0,20}+[ĠĊ]|the|and|of|is)|▁(?=\p{L})|<0x[0-9A-F]{2}>"
)
_SPACED_MARKERS = regex.compile(r"(?:[ĠĊ]\S{0,30}+\s){3}")
# UTF-8 read as Latin-1 or cp1252, or left in byte-level BPE's alphabet: a lead byte, then continuation bytes.
_CONTINUATION = r"[\x80-\xbf\u0122-\u0143€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]"
_MOJIBAKE = regex.compile(rf"[ÂÃÐÑ]{_CONTINUATION}|[â-éð]{_CONTINUATION}{{2}}")
_UNPRINTABLE = regex.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f\x7f\p{Cs}\p{Co}]")
_TOKENIZER_CUE = regex.compile(r"tokeni[sz]|special token|chat template|prompt format|\bbpe\b|sentencepiece|\bbert\b")
_TOKEN_MENTION = regex.compile(r"\b(?:tokens?|tokeni[sz]\w{1,6}|template|markers?|tags?)\b", regex.I)
_ENCODING_CUE = regex.compile(r"mojibake|utf-?8|unicode|encoding|u\+fffd|replacement char", regex.I)


def find_artifacts(reply: Passage) -> Iterator[str]:
    if not reply.asks_for(_TOKENIZER_CUE):
        if _leaks_special_tokens(reply):
            yield "special-token"
        if _has_bpe_markers(reply.prose) and not _has_bpe_markers(reply.prompt):
            yield "bpe-marker"
    explained = 4 if reply.asks_for(_ENCODING_CUE) or _ENCODING_CUE.search(reply.text) else 0
    # A token budget can cut the last character in two.
    body = reply.text.rstrip().removesuffix("\ufffd") or reply.text
    if body.count("\ufffd") > explained and "\ufffd" not in reply.prompt:
        yield "replacement-character"
    if len(_MOJIBAKE.findall(reply.prose)) >= 2 + explained and not _MOJIBAKE.search(reply.prompt):
        yield "mojibake"
    if len(_UNPRINTABLE.findall(reply.text)) >= min(2, len(reply.text)) and not _UNPRINTABLE.search(reply.prompt):
        yield "unprintable"


def _has_bpe_markers(text: str) -> bool:
    return len(_BPE_MARKER.findall(text)) >= 2 or bool(_SPACED_MARKERS.search(text))


def _leaks_special_tokens(reply: Passage) -> bool:
    tokens = _SPECIAL_TOKEN.findall(_STRIKETHROUGH.sub("", reply.prose))
    shown = set(_SPECIAL_TOKEN.findall(reply.prompt))
    if len(_THINK_TAG.findall(reply.prose)) > 3:
        return True
    if len(tokens) <= len(set(tokens)) + 1 and _TOKEN_MENTION.search(_SPECIAL_TOKEN.sub("", reply.prose)):
        return False
    return not shown.issuperset(tokens)
