"""The requests of one round: chats, long replies, prompts of every length, shared prefixes, and a full batch."""

import math
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from moecheck.checks import corpus
from moecheck.checks.serving import chats
from moecheck.engines.protocol import Tokenizer
from moecheck.engines.traffic import Request, TrafficFacts
from moecheck.tracer.traffic import SHARED_PREFIX, Windows, last_positions


@dataclass(frozen=True)
class Load:
    long_replies: int
    reply_tokens: int
    in_flight: int
    max_position: int
    odd_lengths: int  # prompts, beside those that end at a boundary
    prefixes: Sequence[int]
    crowd: int  # at most
    has_seeds: bool = False  # vLLM's CPU build dies when it prefills a seeded request in chunks


LOADS = {
    "full": Load(48, 384, 48, 32768, 8, (72, SHARED_PREFIX, 1032), 1024, has_seeds=True),
    "cpu": Load(12, 288, 12, 8192, 2, (72, SHARED_PREFIX), 64),
    "light": Load(12, 160, 4, 2048, 0, (72,), 0),
}
GREEDY = {"temperature": 0.0}
# A stray token stands out where the settings forbid it. The temperature shows best where they allow many.
SETTINGS: list[dict[str, Any]] = [
    {"temperature": 1.0, "top_k": 10},
    GREEDY,
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 10},
    {"temperature": 0.6},
]
# A server's own logprobs may be from before or after its sampler's settings. With these, both are the same.
PLAIN_SETTINGS: list[dict[str, Any]] = [{"temperature": 1.0, "top_p": 1.0}, GREEDY]
SHORT_REPLY, SHORT_PROMPT, CUE = 24, 12, 16
CROWD, CROWD_REPLY = "crowd", 32
FOLLOWERS = 2  # of each shared prefix
FIRST_IN_FLIGHT = 4
FILLER_TOKENS = 4096
ASSUMED_CONTEXT = 4096
PIECE = re.compile(r"\s*\S{1,4}")  # about a token of English


@dataclass(frozen=True)
class Wave:
    requests: list[Request]
    in_flight: int


class Traffic:
    def __init__(
        self, facts: TrafficFacts, tokenizer: Tokenizer | None, load: Load, seed: int, template_args: Mapping[str, Any]
    ) -> None:
        """With no tokenizer, prompts are text, and their lengths are estimates."""
        self._facts, self._load, self._template_args = facts, load, template_args
        self._settings = SETTINGS if facts.can_rescore else PLAIN_SETTINGS
        self._key, self._count = uuid.uuid4().hex, 0
        context = facts.context_length or ASSUMED_CONTEXT
        self._windows: Windows[Any]
        if tokenizer:
            text = tokenizer.encode(corpus.text(), add_special_tokens=False)
            self._windows = Windows(text, tokenizer.encode("")[:1], seed)
        else:
            self._windows, context = Windows(PIECE.findall("\n\n".join(corpus.articles())), [], seed), context // 2
        self._is_text, self._random = tokenizer is None, self._windows.random
        self._context = context
        self.max_position = min(load.max_position, context)

    def waves(self, logged: Sequence[Request] = ()) -> Iterator[Wave]:
        """A few requests first, so that a fault which needs load or time has right replies before it."""
        prefixes = [self._windows.prompt(length) for length in self._load.prefixes if 2 * length < self.max_position]
        leaders = [self._raw("prompt", prefix, SHORT_REPLY) for prefix in prefixes]
        yield Wave([*leaders, *self._short_chats()], min(FIRST_IN_FLIGHT, self._load.in_flight))

        long_replies = self._long_replies()
        followers = [self._follower(prefix, number) for prefix in prefixes for number in range(FOLLOWERS)]
        arriving = [*self._lengths(), *followers, *logged, *long_replies[self._load.in_flight // 2 :]]
        self._random.shuffle(arriving)
        # Half the places go to long replies, and the others are prefilled while those are decoded.
        yield Wave([*long_replies[: self._load.in_flight // 2], *arriving], self._load.in_flight)

        if self._load.crowd:
            crowd = self.crowd(min(self._facts.max_requests or math.inf, self._load.crowd))
            yield Wave(crowd, len(crowd))

        if logged:  # now each finds its prefix in the cache
            again = [Request(f"{each.id}, again", each.body, each.cache_key) for each in logged]
            yield Wave(again, len(again) if self._load.crowd else self._load.in_flight)

    def crowd(self, size: float) -> list[Request]:
        """Short requests, of which the first half is sampled. A wrong row shows best in a greedy one."""
        count = int(size)
        settings = [self._settings[0] if index < count // 2 else GREEDY for index in range(count)]
        return [self._raw(CROWD, self._windows.prompt(SHORT_PROMPT), CROWD_REPLY, each) for each in settings]

    def interruptions(self, count: int) -> list[Request]:
        return [self._raw("prompt", self._windows.prompt(4 * SHORT_PROMPT), 2 + index % 3) for index in range(count)]

    def fillers(self, tokens: int) -> list[Request]:
        """Prompts that only take up blocks of the KV cache. None shares a prefix."""
        length = min(FILLER_TOKENS, self._context - 1)
        bodies = (self._raw("filler", self._windows.prompt(length), 1).body for _ in range(math.ceil(tokens / length)))
        return [Request("filler", body, uuid.uuid4().hex) for body in bodies]

    def _short_chats(self) -> list[Request]:
        if self._facts.chat_refusal:
            return []
        return [self._chat(body | GREEDY) for body in chats.short_chats(self._random, self._context)]

    def _long_replies(self) -> list[Request]:
        most = min(self._load.reply_tokens, self._context // 2)
        requests = []
        for number, settings in zip(range(self._load.long_replies), cycle(self._settings)):
            # Of different lengths, so that they do not end together.
            max_tokens = self._random.randint(3 * most // 4, most)
            # A seed takes a request down another path of the sampler, and few users give one.
            seeded = {"seed": self._random.randrange(2**31)} if self._load.has_seeds and number % 5 == 4 else {}
            if self._facts.chat_refusal or (number % 7 == 6 and not self._is_text):
                requests.append(self._raw("text", self._windows.prompt(3 * CUE), max_tokens, settings | seeded))
            else:
                body = chats.long_chat(self._random, number) | {"max_tokens": max_tokens}
                requests.append(self._chat(body | settings | seeded))
        return requests

    def _lengths(self) -> list[Request]:
        """Each ends as it began, so that its reply depends on its far end."""
        ends = last_positions(self.max_position, SHORT_REPLY)
        shortest, longest = math.log(SHORT_REPLY + 2), math.log(max(self.max_position / 4, SHORT_REPLY + 2))
        ends += [int(math.exp(self._random.uniform(shortest, longest))) for _ in range(self._load.odd_lengths)]
        prompts = [self._windows.prompt(end - SHORT_REPLY) for end in ends]
        cued = [prompt[:-CUE] + prompt[1 : CUE + 1] if len(prompt) > 4 * CUE else prompt for prompt in prompts]
        return [self._raw("prompt", prompt, SHORT_REPLY) for prompt in cued]

    def _follower(self, prefix: list[Any], number: int) -> Request:
        """It begins to repeat the prefix. A model goes on to copy it, and so has to read each cached block."""
        part = len(prefix) // FOLLOWERS
        cue = prefix[number * part + 1 :][:CUE]
        return self._raw("shared prefix", prefix + cue, min(part, self._load.reply_tokens))

    def _raw(self, kind: str, prompt: list[Any], max_tokens: int, settings: Mapping[str, Any] = GREEDY) -> Request:
        body = {"max_tokens": max_tokens, **settings}
        if not self._is_text:
            return self._request(kind, {"prompt": prompt, **body})
        if self._facts.chat_refusal:
            return self._request(kind, {"prompt": "".join(prompt), **body})
        return self._chat(chats.continuing("".join(prompt)) | body, kind)

    def _chat(self, body: dict[str, Any], kind: str = "chat") -> Request:
        arguments = {"chat_template_kwargs": dict(self._template_args)} if self._template_args else {}
        return self._request(kind, body | arguments)

    def _request(self, kind: str, body: dict[str, Any]) -> Request:
        self._count += 1
        return Request(f"{kind} {self._count}", body, self._key)
