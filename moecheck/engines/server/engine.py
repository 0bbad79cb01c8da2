"""Any server as an Engine."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

from moecheck.agent_client.description import LayerFacts
from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest, Generation, Logprobs, ScoreRequest, Scores, Speculated, Tokenizer
from moecheck.engines.server import sending
from moecheck.engines.server.client import Rejected
from moecheck.engines.server.connection import Connection
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.evidence import Evidence
from moecheck.engines.server.feeding import completions
from moecheck.engines.server.launch import require_usable
from moecheck.engines.server.log import LOG_FILE
from moecheck.engines.server.replies import Completion, NoLogprobs, as_generation, require
from moecheck.engines.traffic import Reply, Request, TrafficFacts
from moecheck.errors import NonFiniteReply
from moecheck.progress import Advance, unreported
from moecheck.store.ran import Ran

OWN_TOP_K = 5  # OpenAI's completions give no more
TRIAL_TEXT = "Hello, there."


class ServerEngine:
    def __init__(self, target: Target, kind: type[Dialect]) -> None:
        require_usable(target, kind)
        self._target, self._kind = target, kind
        self._connection = Connection(target, kind)
        self._one_at_a_time = False
        self._widest_batch = 0

    @property
    def tokenizer(self) -> Tokenizer:
        """A named model's is known before the server is ready."""
        return (self._connection.named_model or self._dialect).tokenizer

    @property
    def context_length(self) -> int:
        dialect = self._dialect
        stated = dialect.config.get("max_position_embeddings")
        # One token less, since a server must have room to write one after a text that it scores.
        return dialect.facts.context_length - 1 if dialect.facts.context_length else stated or 2**20

    @property
    def speculates(self) -> bool:
        return bool(self.ran().speculative)

    def score(self, batch: Sequence[ScoreRequest], top_k: int, trace: bool = False) -> list[Scores]:
        dialect = self._dialect
        with self._connection.explaining():
            return [Scores(s) for part in self._parts(batch) for s in dialect.client.run(dialect.score, part, top_k)]

    def decode_batch(self, batch: Sequence[GenerateRequest], top_k: int) -> list[Generation]:
        dialect, self._widest_batch = self._dialect, max(self._widest_batch, len(batch))
        with self._connection.explaining():
            done = [c for part in self._parts(batch) for c in dialect.client.run(dialect.complete, part, top_k)]
            require(all(completion.tokens for completion in done), "sent no tokens")
            return [self._generation(*pair) for pair in zip(done, batch, strict=True)]

    def generate(
        self, requests: Sequence[GenerateRequest], advance: Advance = unreported
    ) -> Iterator[tuple[int, Generation]]:
        dialect = self._dialect
        with self._connection.explaining(), closing(completions(dialect, dict(enumerate(requests)))) as finished:
            for index, completion in finished:
                advance(requests[index].max_tokens)
                yield index, self._generation(completion, requests[index])

    def may_rescore(self) -> bool:
        return self._kind.scores_in_one_request

    def scores_prompts(self) -> bool:
        if not self.may_rescore():
            return False
        try:
            self.rescore([ScoreRequest(self.tokenizer.encode(TRIAL_TEXT))], 1)
        except (NoLogprobs, Rejected):
            return False
        except NonFiniteReply:  # which is for the check to fail
            pass
        return True

    def vocabulary_size(self) -> int | None:
        return self._dialect.config.get("vocab_size")

    def traffic_facts(self) -> TrafficFacts:
        dialect, log = self._dialect, self._connection.last_start()
        facts = deepcopy(dialect.facts)
        if log:
            dialect.read_log("\n".join(log.lines), facts)
        return TrafficFacts(
            can_rescore=self._can_rescore,
            chat_refusal=self._try({"messages": [{"role": "user", "content": TRIAL_TEXT}]}).refusal,
            follows_template=not dialect.has_own_chat_format(),
            context_length=self.context_length,
            max_requests=facts.slots,
            kv_cache_tokens=facts.kv_cache_tokens,
        )

    def send(self, requests: Sequence[Request], in_flight: int, advance: Advance = unreported) -> list[Reply]:
        top_k = 0 if self._can_rescore else OWN_TOP_K
        with self._connection.explaining():
            return list(map(self._without_paths, sending.send(self._dialect, requests, in_flight, top_k, advance)))

    def rescore(self, batch: Sequence[ScoreRequest], top_k: int) -> list[Logprobs]:
        with self.own_prefix_cache():
            return [scores.logprobs for scores in self.score(batch, top_k)]

    def speculate(self, request: GenerateRequest) -> Speculated:
        dialect = self._dialect
        with self._connection.explaining():
            completion, steps = dialect.client.run(dialect.speculate, request)
            require(completion.tokens, "sent no tokens")
            return Speculated(self._generation(completion, request), max(steps, 1))

    @contextmanager
    def varied(self) -> Iterator[str]:
        self._one_at_a_time = True
        try:
            yield "one request at a time"
        finally:
            self._one_at_a_time = False

    @contextmanager
    def own_prefix_cache(self) -> Iterator[None]:
        """Nothing that was computed before is used again."""
        dialect = self._dialect
        before, dialect.cache_salt = dialect.cache_salt, uuid.uuid4().hex
        try:
            yield
        finally:
            dialect.cache_salt = before

    def ran(self) -> Ran:
        dialect, connection, kernels = self._dialect, self._connection, self._kernels()
        with connection.explaining():
            return Evidence(dialect, connection.last_start(), kernels, connection.redactor).ran(self._widest_batch)

    def close(self) -> None:
        self._connection.close()

    def start(self) -> None:
        self._connection.start()

    def scoring_unsupported_reason(self) -> str | None:
        return self._kind.scoring_unsupported_reason

    def logs(self) -> dict[str, bytes]:
        log = self._connection.log_text()
        return {} if log is None else {LOG_FILE: log.encode()}

    def dry_run(self) -> str:
        launch = self._connection.launch
        shell = launch.as_shell() if launch else f"# nothing is started: {self._target.portable()['url']} is used"
        return self._connection.redactor.without_secrets(shell)

    @property
    def _dialect(self) -> Dialect:
        return self._connection.dialect

    @cached_property
    def _can_rescore(self) -> bool:
        """An older release may not tell a reply's tokens."""
        return self.scores_prompts() and bool(self._try({"prompt": TRIAL_TEXT}).tokens)

    def _try(self, body: dict[str, Any]) -> Reply:
        with self._connection.explaining():
            (reply,) = sending.send(self._dialect, [Request("trial", body | {"max_tokens": 1})], 1, 0, unreported)
        return self._without_paths(reply)

    def _without_paths(self, reply: Reply) -> Reply:
        return replace(reply, refusal=self._connection.redactor.portable(reply.refusal)) if reply.refusal else reply

    def _kernels(self) -> list[tuple[int, LayerFacts]]:
        """Of each layer on each rank, where an agent tells."""
        return []

    def _parts(self, batch: Sequence[Any]) -> list[Sequence[Any]]:
        return [[request] for request in batch] if self._one_at_a_time else [batch]

    def _generation(self, completion: Completion, request: GenerateRequest) -> Generation:
        return as_generation(completion, request, self.tokenizer, self._dialect.end_tokens)
