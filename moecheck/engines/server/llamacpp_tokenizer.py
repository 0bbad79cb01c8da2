"""The tokenizer inside a GGUF file, through the server that has loaded it."""

from collections.abc import Mapping, Sequence
from typing import Any

from moecheck.engines import chat
from moecheck.engines.protocol import Tokens
from moecheck.engines.server.client import Client
from moecheck.engines.server.replies import require


class ServerTokenizer:
    fingerprint = None

    def __init__(self, client: Client, props: Mapping[str, Any]) -> None:
        self._client, self._template = client, props.get("chat_template")
        self._named_tokens = {name: props[name] for name in ("bos_token", "eos_token") if props.get(name)}
        self._texts: dict[int, str] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    @property
    def start_token(self) -> int:
        return self.encode(next(iter(self._named_tokens.values())), add_special_tokens=False)[-1]

    def encode(self, text: str, add_special_tokens: bool = True) -> Tokens:
        tokens = self._ask("/tokenize", {"content": text, "add_special": add_special_tokens}, "tokens")
        require(tokens or not text, "sent no tokens for a text")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        if len(tokens) == 1 and tokens[0] in self._texts:
            return self._texts[tokens[0]]
        text = self._ask("/detokenize", {"tokens": list(tokens)}, "content")
        if len(tokens) == 1:  # replay asks for thousands
            self._texts[tokens[0]] = text
        return text

    def without_special_tokens(self, text: str) -> str:
        return chat.without(list(self._named_tokens.values()), text)

    def render_chat(self, messages: Sequence[Mapping[str, str]], arguments: Mapping[str, Any]) -> str:
        return chat.render_chat(self._template, messages, arguments, self._named_tokens)

    def _ask(self, path: str, body: dict[str, Any], key: str) -> Any:
        reply = self._client.run(self._client.json, path, body)
        require(isinstance(reply, dict) and key in reply, f"its reply to {path} has no '{key}'")
        return reply[key]
