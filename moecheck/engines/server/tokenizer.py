"""A model's tokenizer files behind the Tokenizer protocol."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from moecheck.config.files import read_text
from moecheck.engines import chat
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.protocol import Tokens
from moecheck.engines.server import vocabularies
from moecheck.errors import UsageError, describe

WAY_OUT = "Name a hub id or folder with a tokenizer.json under target.server.tokenizer in a recipe."


class FileTokenizer:
    def __init__(self, files: ModelFiles) -> None:
        config = files.json("tokenizer_config.json")
        self._tokenizer, default_tokens = _load(files, config)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._named_tokens = default_tokens | {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = files.path("chat_template.jinja")
        self._template = read_text(template) if template else _default_template(config.get("chat_template"))

    @cached_property
    def fingerprint(self) -> str:
        return chat.fingerprint(self._tokenizer.get_vocab())

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    @property
    def start_token(self) -> int:
        return self._named("bos_token" if "bos_token" in self._named_tokens else "eos_token") or 0

    @property
    def end_token(self) -> int | None:
        return self._named("eos_token")

    @cached_property
    def ids_by_text(self) -> dict[str, list[int]]:
        ids = sorted(self._tokenizer.get_vocab().values())
        texts = self._tokenizer.decode_batch([[id] for id in ids], skip_special_tokens=False)
        by_text = defaultdict(list)
        for id, text in zip(ids, texts, strict=True):
            by_text[text].append(id)
        return dict(by_text)

    def encode(self, text: str, add_special_tokens: bool = True) -> Tokens:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_all(self, texts: Sequence[str], add_special_tokens: bool) -> list[Tokens]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    def without_special_tokens(self, text: str) -> str:
        return chat.without(self.control_tokens, text)

    def render_chat(self, messages: Sequence[Mapping[str, str]], arguments: Mapping[str, Any]) -> str:
        return chat.render_chat(self._template, messages, arguments, self._named_tokens)

    def render_chat_on(
        self, day: date, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any], template: str | None
    ) -> str:
        return chat.render_chat(template or self._template, messages, arguments, self._named_tokens, day)

    @cached_property
    def control_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]

    def _named(self, name: str) -> int | None:
        return self._tokenizer.token_to_id(self._named_tokens.get(name, ""))


def _load(files: ModelFiles, config: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """With the named tokens that its format implies."""
    if path := files.path("tokenizer.json"):
        with _reading(path, files):
            return tokenizers.Tokenizer.from_file(str(path)), {}
    if path := files.path("tekken.json"):
        with _reading(path, files):
            return vocabularies.from_tekken(path), vocabularies.TEKKEN_NAMED_TOKENS
    if vocabularies.is_kimi(config) and (path := files.path("tiktoken.model")):
        with _reading(path, files):
            return vocabularies.from_kimi(path, config), {}
    raise UsageError(f"{files.name} has no tokenizer.json, no tekken.json and no tiktoken.model of Kimi's. {WAY_OUT}")


@contextmanager
def _reading(path: Path, files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises no narrower class
        raise UsageError(f"Cannot read {path.name} of {files.name} ({describe(error)}). {WAY_OUT}") from error


def _default_template(stated: str | list[dict[str, str]] | None) -> str | None:
    if isinstance(stated, list):
        return next((entry["template"] for entry in stated if entry["name"] == "default"), None)
    return stated
