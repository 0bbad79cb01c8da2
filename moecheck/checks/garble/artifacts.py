"""Debris of the tokenizer and the decoder, which healthy text holds only when it talks about them."""

from collections.abc import Iterator

import regex

from .passage import Passage

_SPECIAL_TOKEN = regex.compile(
    r"<[|｜][^\s|｜<>]{1,40}+[|｜]>|\[/?(?:INST|PAD|UNK|CLS|SEP|MASK|BOS|EOS|TOOL_CALLS|gMASK|unused\d{1,4})\]|<</?SYS>>"
    r"|</?s>|<(?:pad|unk|bos|eos|eop|sop|mask|(?:start|end)_of_\w{1,20}+|fim_\w{1,10}+|(?:unused|extra_id_|SPECIAL_)\d{1,5})>"
)
_STRIKETHROUGH = regex.compile(r"<s>[^<\n]{1,80}+</s>(?!<s>)")
_TOKEN_MENTION = regex.compile(r"(?i)\b(?:tokens?|tokeni[sz]\w{1,6}|template|markers?|tags?)\b")
# Byte-level BPE writes a space as Ġ and a newline as Ċ. Maltese has both letters, but only at the start of a word.
_BPE_MARKER = regex.compile(
    r"(?<=[^\s\p{Lu}\-'\"(])[ĠĊ]|[ĠĊ](?=[a-z]{0,20}+[ĠĊ]|the|and|of|is|\S{0,30}+\s[ĠĊ])|▁(?=\p{L})|<0x[0-9A-F]{2}>"
)
# UTF-8 read as Latin-1 or cp1252, or left in byte-level BPE's alphabet: a lead byte, then continuation bytes.
_CONTINUATION = r"[\x80-\xbf\u0122-\u0143€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]"
_MOJIBAKE = regex.compile(rf"[ÂÃÐÑ]{_CONTINUATION}|[â-éð]{_CONTINUATION}{{2}}")
_REPLACEMENT = regex.compile(r"\ufffd(?!\s*+\Z)|^\s*+\ufffd")  # a token budget can cut the last character in two
_UNPRINTABLE = regex.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f\x7f\p{Cs}\p{Co}]")
_TOKENIZER_CUE = regex.compile(r"tokeni[sz]|special token|chat template|prompt format|\bbpe\b|sentencepiece|\bbert\b")
_ENCODING_CUE = regex.compile(r"(?i)mojibake|utf-?8|unicode|encoding|u\+fffd|replacement char")


def find_artifacts(reply: Passage) -> Iterator[str]:
    about_tokens = reply.asks_for(_TOKENIZER_CUE)
    explained = 4 if reply.asks_for(_ENCODING_CUE) or _ENCODING_CUE.search(reply.text) else 0
    for reason, pattern, text, limit in (
        ("bpe-marker", _BPE_MARKER, "" if about_tokens else reply.unfenced, 2),
        ("replacement-character", _REPLACEMENT, reply.text, 1 + explained),
        ("mojibake", _MOJIBAKE, reply.unfenced, 2 + explained),
        ("unprintable", _UNPRINTABLE, reply.text, min(2, len(reply.text))),
    ):
        if len(pattern.findall(text)) >= limit and not pattern.search(f"{reply.prompt}."):
            yield reason
    tokens = _SPECIAL_TOKEN.findall(_STRIKETHROUGH.sub("", reply.unfenced))
    mentioned = len(tokens) <= len(set(tokens)) + 1 and _TOKEN_MENTION.search(_SPECIAL_TOKEN.sub("", reply.unfenced))
    leaked = not mentioned and set(tokens) - set(_SPECIAL_TOKEN.findall(reply.prompt))
    if not about_tokens and (leaked or reply.unfenced.count("think>") > 3):
        yield "special-token"
