"""A transformers tokenizer behind the Tokenizer protocol."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from moecheck.engines.protocol import Tokens
from moecheck.errors import UsageError, describe

# Some chat templates (Granite's, Llama's) write today's date into the prompt; a baseline would last one day.
# transformers passes only plain data to a template, so the clock is replaced by a macro in the template's own language.
PINNED_DATE = datetime(2025, 1, 15)
_DIRECTIVES = (f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTxXyYzZ", "-d", "-m"))
_REPLACEMENTS = "".join(f"|replace('{code}', '{PINNED_DATE.strftime(code)}')" for code in _DIRECTIVES)
PINNED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _REPLACEMENTS + " }}{% endmacro %}\n"


class LocalTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def fingerprint(self) -> str:
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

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
        for token in self._special_tokens:
            text = text.replace(token, "")
        return text

    @cached_property
    def _special_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]

    def render_chat(self, messages: Sequence[Mapping[str, str]], arguments: Mapping[str, Any]) -> str:
        if not self.has_chat_template:
            raise UsageError("The recipe asks for chat, but this model has no chat template. Set 'chat: false'.")
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                chat_template=PINNED_CLOCK + self._tokenizer.get_chat_template(),
                **arguments,
            )
        except Exception as error:  # a template can raise anything
            raise UsageError(f"The chat template failed ({describe(error)}). Check chat_template_args.") from error
