"""Greedy generations at fixed batch sizes, each scored again through prefill."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from moecheck.checks.golden.garbling import require_no_collapse
from moecheck.checks.golden.prompts import builtin_prompts, by_id, expectations
from moecheck.checks.golden.replies import (
    GATE,
    TOP_K,
    Reply,
    Row,
    batches,
    between,
    decode_against_prefill,
    has_prefill,
    key,
    read_replies,
    read_rows,
)
from moecheck.checks.probes import padded_batches
from moecheck.compare.divergence import distance, to_arrays
from moecheck.compare.limits import as_dithered
from moecheck.config.recipe import GoldenPrompt, Recipe
from moecheck.engines.protocol import (
    Dithering,
    Engine,
    GenerateRequest,
    Generation,
    Logprobs,
    ScoreRequest,
    Tokens,
    scoring_unsupported_reason,
)
from moecheck.errors import UsageError
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement, digest


class GoldenPlan:
    """The largest batch writes whole replies. The other sizes repeat their first `repeat_tokens`."""

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self._engine, self._settings, self._allow_garbled = engine, recipe.golden, recipe.allow_garbled
        builtin = builtin_prompts(recipe.golden, engine.tokenizer.has_chat_template)
        self._prompts = by_id([*builtin, *recipe.golden.prompts])
        self._tokens = {id: self._encode(id, prompt, recipe) for id, prompt in self._prompts.items()}
        self._sizes = sorted(set(recipe.golden.batch_sizes), reverse=True)
        self._scored: list[tuple[str, Tokens, Logprobs]] = []
        settings = {
            "tokenizer": engine.tokenizer.fingerprint,
            "golden prompts": sorted(self._prompts),
            "batch_sizes": self._sizes,
            "max_tokens": recipe.golden.max_tokens,
            "repeat_tokens": recipe.golden.repeat_tokens,
            "top_k": TOP_K,
        }
        protocol = CheckProtocol(settings=settings, items={id: digest(tokens) for id, tokens in self._tokens.items()})
        about = {"prefill": not scoring_unsupported_reason(engine)}
        gate = {"expectations": expectations(self._prompts, builtin), "max_mean_kl": recipe.replay.max_mean_kl}
        self.header = CheckHeader(kind="golden", protocol=protocol, gate=gate, about=about)

    def measure(self, into: Measurement) -> Iterator[None]:
        self._scored = []
        with progress("golden", len(self._sizes) * len(self._prompts)) as advance:
            for size in self._sizes:
                for generations in self._decode(size):
                    self._store(generations, size, into)
                    advance(sum(row.filler_row is None for row in generations))
                into.header.complete = size == self._sizes[-1]
                yield

    def measure_noise(self, measured: Measurement) -> None:
        replies = read_replies(measured)
        whole = {reply.id: reply for reply in replies if reply.batch_size == self._sizes[0]}
        again = Measurement(self.header)
        with self._engine.varied() as how, progress("golden, again"):
            self._scored = []
            for generations in self._decode(self._sizes[0]):
                self._store(generations, self._sizes[0], again)
        require_no_collapse(read_rows(again), self._allow_garbled)
        groups = [[reply for reply in replies if reply.batch_size == size] for size in self._sizes]
        groups.append(read_replies(again))
        distances = [decode_against_prefill(group) for group in groups if has_prefill(measured)]
        distances += [between((whole[reply.id], reply) for reply in group) for group in groups[1:]]
        noise = {name: max(found[name] for found in distances) for name in GATE.statistics}
        measured.header.noise = {"how": how, **noise}
        if isinstance(self._engine, Dithering) and self._engine.can_dither():
            measured.header.noise |= self._response_to_rounding(self._engine, list(whole.values()))

    def _response_to_rounding(self, engine: Dithering, replies: list[Reply]) -> dict[str, Any]:
        """The replies are scored and not written again, so that no token is lost to a divergence."""
        self._scored = []
        with engine.dithered(seed=0):
            self._score_new([(reply.id, reply.tokens) for reply in replies])
        found = distance(
            Logprobs.join([reply.prefill for reply in replies if reply.prefill is not None]),
            Logprobs.join([self._prefill(reply.id, reply.tokens)[0] for reply in replies]),
        )
        return as_dithered({name: found[name] for name in GATE.statistics})

    def _decode(self, size: int) -> Iterator[dict[Row, Generation]]:
        """A row that fills a batch is left out if it repeats its twin bit for bit."""
        settings = self._settings
        length = settings.max_tokens if size == self._sizes[0] else min(settings.repeat_tokens, settings.max_tokens)
        twins: dict[str, Generation] = {}
        for rows in batches(list(self._prompts), size):
            batch = [GenerateRequest(self._tokens[row.id], length) for row in rows]
            kept = {}
            for row, generation in zip(rows, self._engine.decode_batch(batch, TOP_K), strict=True):
                twin = twins.setdefault(row.id, generation)
                if row.filler_row is None or not _is_identical(generation, twin):
                    kept[row] = generation
            yield kept

    def _store(self, generations: dict[Row, Generation], size: int, into: Measurement) -> None:
        if has_prefill(into):
            self._score_new([(row.id, generation.tokens) for row, generation in generations.items()])
        for row, generation in generations.items():
            assert generation.logprobs is not None
            name = key(row.id, size, row.filler_row)
            texts = {"prompt": self._prompts[row.id].prompt, "text": generation.text}
            into.records.append({**row.fields(size), **texts, "tokens": generation.tokens})
            into.arrays |= to_arrays(f"{name}/decode", generation.logprobs)
            if has_prefill(into):
                into.arrays |= to_arrays(f"{name}/prefill", self._prefill(row.id, generation.tokens)[0])

    def _score_new(self, replies: list[tuple[str, Tokens]]) -> None:
        new: list[tuple[str, Tokens]] = []
        for reply in replies:
            if reply not in new and not self._prefill(*reply):
                new.append(reply)
        for part in padded_batches(new, lambda reply: len(self._tokens[reply[0]]) + len(reply[1])):
            batch = [ScoreRequest(self._tokens[id] + tokens, first=len(self._tokens[id])) for id, tokens in part]
            scores = self._engine.score(batch, TOP_K)
            self._scored += [(*reply, found.logprobs) for reply, found in zip(part, scores, strict=True)]

    def _prefill(self, id: str, tokens: Tokens) -> list[Logprobs]:
        """A reply that is the start of one already scored needs no scoring."""
        length = len(tokens)
        return [found[:length] for other, whole, found in self._scored if other == id and whole[:length] == tokens]

    def _encode(self, id: str, prompt: GoldenPrompt, recipe: Recipe) -> Tokens:
        tokenizer, text = self._engine.tokenizer, prompt.prompt
        if prompt.chat:
            text = tokenizer.render_chat([{"role": "user", "content": text}], recipe.chat_template_args)
        tokens = tokenizer.encode(text, add_special_tokens=not prompt.chat)
        if len(tokens) + self._settings.max_tokens > self._engine.context_length:
            raise UsageError(
                f"Golden prompt '{id}' has {len(tokens)} tokens, and with its reply does not fit the model's context "
                f"of {self._engine.context_length}. Shorten it, or lower golden.max_tokens."
            )
        return tokens


def _is_identical(first: Generation, second: Generation) -> bool:
    arrays = zip(vars(first.logprobs).values(), vars(second.logprobs).values(), strict=True)
    return (first.tokens, first.text) == (second.tokens, second.text) and all(np.array_equal(*pair) for pair in arrays)
