"""A transformers tokenizer behind the Tokenizer protocol."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from moecheck.engines import chat
from moecheck.engines.protocol import Tokens


class LocalTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def fingerprint(self) -> str:
        return chat.fingerprint(self._tokenizer.get_vocab())

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def start_token(self) -> int:
        start = self._tokenizer.bos_token_id
        return start if start is not None else self._tokenizer.eos_token_id

    @property
    def end_token(self) -> int | None:
        return self._tokenizer.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> Tokens:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def without_special_tokens(self, text: str) -> str:
        return chat.without(self._special_tokens, text)

    @cached_property
    def _special_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]

    def render_chat(self, messages: Sequence[Mapping[str, str]], arguments: Mapping[str, Any]) -> str:
        template = self._tokenizer.get_chat_template() if self.has_chat_template else None
        return chat.render_chat(template, messages, arguments, self._tokenizer.special_tokens_map)
