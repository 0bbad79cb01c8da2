"""Tokenizers for models without a tokenizer.json: Kimi's tiktoken.model and Mistral's tekken.json.

Both list byte strings by rank. They are read as data, so none of the model's own code runs.
"""

import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

# How Kimi cuts a text before it merges bytes. This is in its tokenizer's code, and in no data file.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
KIMI_MODULES = ("tokenization_kimi", "tokenization_moonshot")
KIMI_RESERVED_TOKENS = 256
TEKKEN_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def is_kimi(tokenizer_config: Mapping[str, Any]) -> bool:
    return any(module in str(tokenizer_config.get("auto_map")) for module in KIMI_MODULES)


def from_kimi(path: Path, tokenizer_config: Mapping[str, Any]) -> Tokenizer:
    """Its special tokens come after the ranks."""
    pairs = [line.split() for line in path.read_bytes().splitlines() if line]
    ids = {b64decode(token, validate=True): int(rank) for token, rank in pairs}
    added = {id: f"<|reserved_token_{id}|>" for id in range(len(ids), len(ids) + KIMI_RESERVED_TOKENS)}
    stated = {int(id): token for id, token in tokenizer_config["added_tokens_decoder"].items()}
    added |= {id: token["content"] for id, token in stated.items()}
    ordinary = [token["content"] for token in stated.values() if not token.get("special", True)]
    return _byte_level_bpe(ids, KIMI_PATTERN, added, ordinary)


def from_tekken(path: Path) -> Tokenizer:
    """Its special tokens come before the ranks, and a text begins with <s>."""
    tekken = json.loads(path.read_bytes())
    config = tekken["config"]
    first, size = config["default_num_special_tokens"], config["default_vocab_size"]
    ids = {b64decode(token["token_bytes"]): first + token["rank"] for token in tekken["vocab"][: size - first]}
    added = {id: f"<SPECIAL_{id}>" for id in range(first)}
    added |= {token["rank"]: token["token_str"] for token in tekken["special_tokens"]}
    tokenizer = _byte_level_bpe(ids, config["pattern"], added, ordinary=[])
    start = TEKKEN_NAMED_TOKENS["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))]
    )
    return tokenizer


def _byte_level_bpe(
    ids: Mapping[bytes, int], pattern: str, added: Mapping[int, str], ordinary: Sequence[str]
) -> Tokenizer:
    """Two tokens merge if they make a third, the lowest id first. Added tokens are special, unless `ordinary`."""
    if missing := [byte for byte in range(256) if bytes([byte]) not in ids]:
        raise ValueError(f"it has no token for {len(missing)} of the 256 bytes")
    # tokenizers writes each byte as a printable character.
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    characters = {byte: 256 + number for number, byte in enumerate(unprintable)}
    by_id = sorted(ids.items(), key=lambda entry: entry[1])
    vocabulary = {token.decode("latin-1").translate(characters): id for token, id in by_id}
    halves = ((token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    vocabulary |= {text: id for id, text in added.items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(text, special=text not in ordinary, normalized=False) for text in added.values()])
    return tokenizer
