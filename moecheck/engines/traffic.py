"""The optional protocol of a server that takes requests as its users send them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Protocol, runtime_checkable

from moecheck.engines.protocol import Logprobs, ScoreRequest, Tokenizer, Tokens
from moecheck.progress import Advance


@dataclass(frozen=True)
class Request:
    id: str
    body: Mapping[str, Any]  # in the OpenAI API's form: `messages` or one `prompt`, and the settings
    cache_key: str = ""  # requests share cached prefixes only with those of the same key

    @property
    def is_chat(self) -> bool:
        return "messages" in self.body


@dataclass
class ToolCall:
    name: str = ""
    arguments: str = ""


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: str | None = None  # None: a stream broke off
    prompt_tokens: Tokens = field(default_factory=list)  # these two are empty unless the server tells them
    tokens: Tokens = field(default_factory=list)
    prompt_length: int = 0
    logprobs: Logprobs | None = None  # its own, from a server that cannot score a reply again. They have no ids
    pieces: list[str] = field(default_factory=list)  # the text of each of their tokens
    refusal: str | None = None


@dataclass(frozen=True)
class TrafficFacts:
    can_rescore: bool  # it may, and its OpenAI-style endpoints tell the tokens of a reply
    chat_refusal: str | None
    follows_template: bool = False  # it renders chats with the checkpoint's template, and not with code of its own
    context_length: int | None = None
    max_requests: int | None = None  # in one step
    kv_cache_tokens: int | None = None


@runtime_checkable
class ChatTokenizer(Tokenizer, Protocol):
    @property
    def control_tokens(self) -> list[str]:
        """Those that a server leaves out of a reply's text."""

    def render_chat_on(
        self, day: date, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any], template: str | None
    ) -> str:
        """As a server would on that day. `template` takes the place of the checkpoint's."""


@runtime_checkable
class TakesTraffic(Protocol):
    """It has no property, since `isinstance` would read it, and so start the server."""

    def may_rescore(self) -> bool:
        """Whether it scores a whole text in one request. This is known before it is ready."""

    def scores_prompts(self) -> bool:
        """Whether it really does. A gateway or a flag may keep the logprobs back."""

    def vocabulary_size(self) -> int | None: ...

    def traffic_facts(self) -> TrafficFacts: ...

    def send(self, requests: Sequence[Request], in_flight: int, advance: Advance = ...) -> list[Reply]:
        """In their order, and each as soon as fewer than `in_flight` are unanswered."""

    def rescore(self, batch: Sequence[ScoreRequest], top_k: int) -> list[Logprobs]:
        """With nothing taken from a prefix cache."""
