"""Greedy generations from an engine that takes text."""

from collections.abc import Iterator
from typing import cast

from moecheck.checks.golden.garbling import require_no_collapse
from moecheck.checks.golden.prompts import builtin_prompts, by_id, expectations, openings
from moecheck.checks.golden.replies import GATE, TOP_K, Row, Written, batches, between, key, read_replies, read_rows
from moecheck.checks.golden.text_judging import Divergences, rate_limit
from moecheck.checks.protocol import SENT_AS
from moecheck.compare.divergence import to_arrays
from moecheck.compare.precision import arithmetic
from moecheck.config.recipe import GoldenPrompt, Recipe
from moecheck.engines.protocol import ChatPrompt, Engine, GenerateRequest, Generation, TakesText
from moecheck.errors import NoVerdict
from moecheck.progress import Advance, progress
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement, digest


class TextGoldenPlan:
    """As GoldenPlan, with no prefill. A text says far less than logprobs do, so many short replies are added."""

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self._engine, self._settings, self._template_args = engine, recipe.golden, recipe.chat_template_args
        self._allow_garbled = recipe.allow_garbled
        server = cast(TakesText, engine)
        # Raw where they can be: a server's chat template may write today's date into a prompt.
        builtin = builtin_prompts(recipe.golden, has_chat=not server.takes_raw_text())
        if not server.takes_raw_text():  # the known answers continue a text, and a chat's reply need not
            builtin = [prompt.model_copy(update={"contains": None, "regex": None}) for prompt in builtin]
        self._openings = by_id(openings() if builtin else [])
        self._prompts = by_id([*builtin, *recipe.golden.prompts, *self._openings.values()])
        self._sizes = sorted(set(recipe.golden.batch_sizes), reverse=True)
        settings = {
            SENT_AS: " and ".join(sorted({server.sent_as(prompt.chat) for prompt in self._prompts.values()})),
            "golden prompts": sorted(self._prompts.keys() - self._openings.keys()),
            "batch_sizes": self._sizes,
            **recipe.golden.model_dump(include={"max_tokens", "repeat_tokens"}),
            "top_k": TOP_K,
        }
        items = {
            id: digest([prompt.prompt, self._template_args if prompt.chat else None])
            for id, prompt in self._prompts.items()
        }
        gate = {"expectations": expectations(self._prompts, builtin), "max_mean_kl": recipe.replay.max_mean_kl}
        has_chat = not server.takes_raw_text() or any(prompt.chat for prompt in self._prompts.values())
        about = {"prefill": False, "server_template": has_chat}
        protocol = CheckProtocol(settings=settings, items=items)
        self.header = CheckHeader(kind="golden", protocol=protocol, gate=gate, about=about)

    def measure(self, into: Measurement) -> Iterator[None]:
        with progress("golden", len(self._sizes) * len(self._prompts)) as advance:
            for size in self._sizes:
                self._measure_at(size, into, advance)
                into.header.complete = size == self._sizes[-1]
                yield

    def measure_noise(self, measured: Measurement) -> None:
        replies, again = read_replies(measured), Measurement(self.header)
        with self._engine.varied() as how, progress("golden, again", len(self._prompts)) as advance:
            self._measure_at(self._sizes[0], again, advance)
        require_no_collapse(read_rows(again), self._allow_garbled)
        whole = {reply.id: reply for reply in replies if reply.batch_size == self._sizes[0]}
        groups = [[reply for reply in replies if reply.batch_size == size] for size in self._sizes[1:]]
        repeats = [[(whole[reply.id], reply) for reply in group] for group in [*groups, read_replies(again)]]
        worst = max(map(Divergences.among, repeats), key=lambda found: found.rate)
        if worst.exceed(limit := rate_limit(arithmetic(self._engine.ran()), None)):
            raise NoVerdict(
                f"The server does not repeat its own replies: {worst}, which is over {limit.value:.0%}. "
                "It may be sampling in spite of temperature 0. No baseline was recorded."
            )
        with_logprobs = [[pair for pair in pairs if pair[0].tokens and pair[1].tokens] for pairs in repeats]
        distances = [between(pairs) for pairs in with_logprobs if pairs]
        noise = {name: max(found[name] for found in distances) for name in GATE.statistics} if distances else {}
        measured.header.noise = {"how": how, "divergence_rate": worst.rate, **noise}

    def _measure_at(self, size: int, into: Measurement, advance: Advance) -> None:
        """Stores all or nothing, so that what an error leaves can be judged."""
        short = min(self._settings.repeat_tokens, self._settings.max_tokens)
        length = self._settings.max_tokens if size == self._sizes[0] else short
        own = [id for id in self._prompts if id not in self._openings]
        generations = self._decode(own, size, length, TOP_K, advance)
        generations |= self._decode(list(self._openings), size, short, 0, advance)
        for row, generation in generations.items():
            assert generation.logprobs is not None
            is_opening = row.id in self._openings
            written = Written(
                token_count=generation.token_count, max_tokens=short if is_opening else length, is_opening=is_opening
            )
            reply = {"text": generation.text, "tokens": generation.tokens, "written": written.model_dump()}
            into.records.append({**row.fields(size), "prompt": self._prompts[row.id].prompt, **reply})
            into.arrays |= to_arrays(f"{key(row.id, size, row.filler_row)}/decode", generation.logprobs)

    def _decode(self, ids: list[str], size: int, length: int, top_k: int, advance: Advance) -> dict[Row, Generation]:
        generations: dict[Row, Generation] = {}
        for rows in batches(ids, size):
            batch = [GenerateRequest([], length, text=self._text(self._prompts[row.id])) for row in rows]
            generations |= zip(rows, self._engine.decode_batch(batch, top_k), strict=True)
            advance(sum(row.filler_row is None for row in rows))
        return generations

    def _text(self, prompt: GoldenPrompt) -> str | ChatPrompt:
        if prompt.chat:
            return ChatPrompt([{"role": "user", "content": prompt.prompt}], self._template_args)
        return prompt.prompt
