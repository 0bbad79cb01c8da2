"""An lm-eval model class over any Engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from lm_eval.api.model import LM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from moecheck.checks.probes import padded_batches
from moecheck.config.recipe import Recipe, Sampling, TaskSettings
from moecheck.engines.protocol import BatchTokenizer, Engine, GenerateRequest, Generation, ScoreRequest, Served, Tokens
from moecheck.errors import NonFiniteReply, NoVerdict, UsageError
from moecheck.progress import Advance, unreported
from moecheck.store.snapshot import digest

DEFAULT_MAX_TOKENS = 256  # lm-eval's
NAN_PROBE_TOKENS = 2  # one from prefill and one from decode
NAN_PROBE_TOP_K = 2  # a list of one is taken for a server that ignores the count


@dataclass(frozen=True)
class Answer:
    text: str  # all that was written, up to the stop string
    graded: str  # what follows the reasoning block
    generation: Generation


class EngineLM(LM):
    def __init__(self, engine: Engine, recipe: Recipe, settings: TaskSettings) -> None:
        super().__init__()
        self._engine, self._recipe, self._settings = engine, recipe, settings
        self._encoded: dict[str, Tokens] = {}
        self._sees_nan = True

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        rendered = self._engine.tokenizer.render_chat(chat_history, self._recipe.chat_template_args)
        opening = chat_history[-1]["content"].strip()
        # Without a generation prompt, the last message is the start of the reply and must stay open.
        return rendered if add_generation_prompt else rendered[: rendered.rindex(opening) + len(opening)]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        answers = dict(self.answer([self.generate_request(request) for request in requests]))
        return [answers[index].graded for index in range(len(requests))]

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return self._score([self.score_request(request) for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        start, length = self._engine.tokenizer.start_token, self._engine.context_length - 1
        totals = []
        for request in requests:
            windows = map(
                make_disjoint_window, get_rolling_token_windows(self._encode(request.args[0]), start, length, 1)
            )
            scores = self._score([ScoreRequest(context + rest, len(context)) for context, rest in windows])
            totals.append(sum(logprob for logprob, _ in scores))
        return totals

    def likelihoods(self, requests: Sequence[Any]) -> list[Any]:
        """Each request's own kind of log-likelihood, in order."""
        runs = groupby(requests, lambda request: request.request_type)
        return [result for kind, run in runs for result in getattr(self, kind)(list(run))]

    def answer(
        self, requests: Sequence[GenerateRequest], advance: Advance = unreported
    ) -> Iterator[tuple[int, Answer]]:
        for index, generation in self._engine.generate(requests, advance):
            yield index, self._cut(generation, requests[index])

    def encode_ahead(self, texts: Sequence[str]) -> None:
        if isinstance(tokenizer := self._engine.tokenizer, BatchTokenizer):
            self._encoded = dict(zip(texts, tokenizer.encode_all(texts, not self._settings.chat), strict=True))

    def generate_requests(self, instance: Any) -> list[GenerateRequest]:
        """One for each of the task's `repeats`; or just one, if they would be greedy and so all the same."""
        if (instance.repeats or 1) == 1:
            return [self.generate_request(instance)]
        first = self.generate_request(instance)
        sampling = self._settings.sampling or _stated_sampling(instance.args[1])
        if sampling is None:
            return [first]
        return [
            replace(first, sampling=_seeded(sampling, instance.args[0], repeat)) for repeat in range(instance.repeats)
        ]

    def generate_request(self, instance: Any) -> GenerateRequest:
        context, options = instance.args
        stated = options.get("max_gen_toks") or options.get("max_new_tokens") or DEFAULT_MAX_TOKENS
        until = options.get("until") or []
        stop = tuple(filter(None, [until] if isinstance(until, str) else until))
        sampling = _seeded(self._settings.sampling, context) if self._settings.sampling else None
        max_tokens = self._settings.max_tokens or stated
        return self._with_prompt(GenerateRequest([], max_tokens, stop, self._recipe.reasoning_end, sampling), context)

    def prompt_settings(self) -> dict[str, Any]:
        """What a baseline must share, for the same text to be the same prompt."""
        return {"tokenizer": self._engine.tokenizer.fingerprint}

    def first_tokens(self, text: str, count: int) -> str:
        tokenizer = self._engine.tokenizer
        tokens = tokenizer.encode(text, add_special_tokens=False)
        return tokenizer.decode(tokens[:count]) if len(tokens) > count else text

    def look_for_nan(self, request: GenerateRequest) -> None:
        """A server's replies have no logprobs, so NaN shows as garbling alone. If that is allowed, ask for some."""
        if not (isinstance(self._engine, Served) and self._recipe.allow_garbled):
            return
        try:
            (probe,) = self._engine.decode_batch([GenerateRequest(request.prompt, NAN_PROBE_TOKENS)], NAN_PROBE_TOP_K)
        except NonFiniteReply:
            raise
        except NoVerdict:  # it may give none and still answer, as TensorRT-LLM does while it drafts
            self._sees_nan = False
            return
        if not probe.finite:
            raise NonFiniteReply("The server's logprobs were NaN.")

    def describe(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """The first reply's length, and whether all were computed without NaN."""
        finite = {"finite": all(each.generation.finite for each in answers)} if self._sees_nan else {}
        return {"tokens": len(answers[0].generation.tokens)} | finite

    def score_request(self, instance: Any) -> ScoreRequest:
        """Split as lm-eval does: space at the context's end belongs to the continuation."""
        context, continuation = instance.args
        head = self._encode(context.rstrip()) if context.strip() else []
        tail = self._encode(context + continuation)[len(head) :]
        if not head:
            start = self._engine.tokenizer.start_token
            head, tail = [start], tail[1:] if tail[:1] == [start] else tail
        self.require_fit(len(head) + len(tail), instance)
        return ScoreRequest(head + tail, len(head))

    def _score(self, requests: Sequence[ScoreRequest]) -> list[tuple[float, bool]]:
        results = []
        for batch in padded_batches(requests, lambda request: len(request.tokens)):
            for request, scores in zip(batch, self._engine.score(batch, top_k=1), strict=True):
                is_greedy = scores.logprobs.top_ids[:, 0].tolist() == request.tokens[request.first :]
                results.append((float(scores.logprobs.chosen.sum()), is_greedy))
        return results

    def _with_prompt(self, request: GenerateRequest, context: str) -> GenerateRequest:
        return replace(request, prompt=self._encode(context) or [self._engine.tokenizer.start_token])

    def _without_special_tokens(self, text: str) -> str:
        return self._engine.tokenizer.without_special_tokens(text)

    def _encode(self, text: str) -> Tokens:
        return self._encoded.get(text) or self._engine.tokenizer.encode(
            text, add_special_tokens=not self._settings.chat
        )

    def require_fit(self, length: int, instance: Any) -> None:
        if length > self._engine.context_length:
            raise UsageError(
                f"Item {instance.doc_id} of {instance.task_name} needs {length} tokens, and the model's context is "
                f"{self._engine.context_length}. Use fewer shots, or a smaller max_tokens."
            )

    def _cut(self, generation: Generation, request: GenerateRequest) -> Answer:
        reasoning, end, answer = (
            generation.text.rpartition(request.stop_after) if request.stop_after else ("", "", generation.text)
        )
        for stop in request.stop:
            answer = answer.split(stop)[0]
        graded = self._without_special_tokens(answer.lstrip() if end else answer)
        # A number in reasoning that never ended is not an answer.
        unfinished = request.stop_after and not end and generation.finish == "length"
        return Answer(reasoning + end + answer, "" if unfinished else graded, generation)


def _stated_sampling(options: Mapping[str, Any]) -> Sampling | None:
    """From a task's `generation_kwargs`."""
    temperature = float(options.get("temperature", 1 if options.get("do_sample") else 0))
    if options.get("do_sample") is False or temperature <= 0:
        return None
    top_k = max(options.get("top_k") or 0, 0)  # engines take 0 or -1 for no limit
    return Sampling(temperature=temperature, top_p=options.get("top_p", 1.0), top_k=top_k or None)


def _seeded(sampling: Sampling, *draw: str | int) -> Sampling:
    """Each item and repeat draws its own numbers, whatever the limit."""
    return sampling.model_copy(update={"seed": int(digest([sampling.seed, *draw])[:15], 16)})
