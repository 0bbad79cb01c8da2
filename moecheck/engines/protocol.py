"""What every engine does: score, generate, and report what ran. And what only servers and drafters do."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, runtime_checkable

import numpy as np

from moecheck.config.recipe import Sampling
from moecheck.progress import Advance
from moecheck.store.ran import Ran

Tokens = list[int]
Finish = Literal["stop", "length"]
NO_TOKEN = -1


@dataclass(frozen=True)
class Logprobs:
    """Next-token distributions at N positions, each cut to its K likeliest tokens."""

    top_ids: np.ndarray  # [N, K]; a list that a server left short is filled up with NO_TOKEN, at a logprob of -inf
    top: np.ndarray  # [N, K], descending
    chosen: np.ndarray  # [N], of the token that really came next

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, positions: slice) -> "Logprobs":
        return Logprobs(self.top_ids[positions], self.top[positions], self.chosen[positions])

    @classmethod
    def join(cls, parts: Sequence["Logprobs"]) -> Self:
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in ("top_ids", "top", "chosen")))


@dataclass(frozen=True)
class LayerTrace:
    """What each of L MoE layers did with T tokens."""

    routing: np.ndarray  # [T, L, top_k], expert ids, ascending
    routing_weights: np.ndarray  # [T, L, 2], the sum and the largest
    sketch: np.ndarray  # [T, L, few], a fixed random projection of the MoE block's output


@dataclass(frozen=True)
class Scores:
    logprobs: Logprobs
    trace: LayerTrace | None = None


@dataclass(frozen=True)
class ScoreRequest:
    tokens: Tokens
    first: int = 1  # the first token whose logprob is wanted


@dataclass(frozen=True)
class ChatPrompt:
    messages: Sequence[Mapping[str, str]]
    template_args: Mapping[str, Any]


@dataclass(frozen=True)
class GenerateRequest:
    prompt: Tokens
    max_tokens: int
    stop: tuple[str, ...] = ()
    stop_after: str | None = None  # stop strings count only after this text: the end of a reasoning block
    sampling: Sampling | None = None
    text: str | ChatPrompt | None = None  # in the place of `prompt`, for an engine that takes text
    name: str | None = None  # of its batch. The server's id for the request then holds this, a dash and its index


@dataclass(frozen=True)
class Generation:
    tokens: Tokens  # with the end-of-text token, if one came
    text: str  # without it
    finish: Finish
    finite: bool
    logprobs: Logprobs | None = None
    token_count: int = 0  # from an engine that takes text


class Tokenizer(Protocol):
    @property
    def fingerprint(self) -> str | None:
        """None if the vocabulary is out of sight."""

    @property
    def has_chat_template(self) -> bool: ...

    @property
    def start_token(self) -> int: ...

    def encode(self, text: str, add_special_tokens: bool = True) -> Tokens: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def without_special_tokens(self, text: str) -> str: ...

    def render_chat(self, messages: Sequence[Mapping[str, str]], arguments: Mapping[str, Any]) -> str:
        """Ends with the assistant's opening if the last message is not the assistant's."""


@runtime_checkable
class BatchTokenizer(Protocol):
    def encode_all(self, texts: Sequence[str], add_special_tokens: bool) -> list[Tokens]:
        """As `encode`, on all cores."""


class Engine(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def context_length(self) -> int: ...

    def score(self, batch: Sequence[ScoreRequest], top_k: int, trace: bool = False) -> list[Scores]:
        """Teacher-force one batch."""

    def decode_batch(self, batch: Sequence[GenerateRequest], top_k: int) -> list[Generation]:
        """Generate, with logprobs, at exactly this batch size from first token to last."""

    def generate(self, requests: Sequence[GenerateRequest], advance: Advance = ...) -> Iterator[tuple[int, Generation]]:
        """As fast as possible. Yields (index, generation) as requests finish, and advances by `max_tokens` for each."""

    def varied(self) -> AbstractContextManager[str]:
        """Compute the same function another way, to measure noise. Yields the way, in words."""

    def ran(self) -> Ran:
        """What has run so far, from evidence and not from the request."""

    def close(self) -> None:
        """End every process that the engine started. It is called on every way out, perhaps twice."""


@runtime_checkable
class Served(Protocol):
    """An engine that is a server."""

    def start(self) -> None:
        """Without waiting until it is ready."""

    def scoring_unsupported_reason(self) -> str | None:
        """Why it cannot give the logprobs of a text that it did not write."""

    def logs(self) -> dict[str, bytes]:
        """By file name, without secrets. They outlast `close`."""

    def dry_run(self) -> str:
        """What would be started, as shell commands."""


@runtime_checkable
class TakesText(Protocol):
    """An engine with no tokenizer in sight.

    A generation's `tokens` are only those at its start that came with logprobs, each as a hash of its text.
    """

    def takes_raw_text(self) -> bool:
        """If not, a raw prompt is sent as a user's message."""

    def sent_as(self, is_chat: bool) -> str:
        """How such a prompt reaches the model, in words. It is stored, and must be the same in a baseline."""


@runtime_checkable
class Dithering(Protocol):
    """An engine that can show how far rounding alone moves its model. A repeat cannot, if it rounds just the same."""

    def can_dither(self) -> bool: ...

    def dithered(self, seed: int) -> AbstractContextManager[None]:
        """With the norms' weights moved by their last bit, so that every layer rounds anew."""


def scoring_unsupported_reason(engine: Engine) -> str | None:
    return engine.scoring_unsupported_reason() if isinstance(engine, Served) else None


@dataclass(frozen=True)
class Speculated:
    generation: Generation
    steps: int  # forward passes of the target model, the prompt's included. With no drafting, one for each token


@runtime_checkable
class Speculating(Protocol):
    """An engine that drafts tokens and then verifies them."""

    @property
    def speculates(self) -> bool: ...

    def speculate(self, request: GenerateRequest) -> Speculated:
        """Generate greedily with drafting, and nothing else in flight."""
