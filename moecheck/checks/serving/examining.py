"""From requests and their replies to records."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from moecheck.causes import Cause
from moecheck.checks import corpus, rescoring
from moecheck.checks.garble import is_stuck
from moecheck.checks.rescoring import Rescored, Rescorer, Writing
from moecheck.checks.serving import exchange
from moecheck.checks.serving.exchange import Template
from moecheck.checks.serving.records import Record
from moecheck.compare import draws
from moecheck.compare.draws import Draw
from moecheck.config.requests import LoggedRequest
from moecheck.engines.protocol import Logprobs
from moecheck.engines.traffic import Reply, Request
from moecheck.progress import Advance, unreported
from moecheck.store.snapshot import PRIVATE

TAIL, SHORT_CONTEXT = 96, 64  # a long prompt's last tokens are scored after all of it, and after this many alone
LONG_PROMPT = 224
# With any other field, as response_format or logit_bias, the server may rightly write what the model would not.
PLAIN_FIELDS = {
    *exchange.FIELDS_OF_A_PLAIN_CHAT,
    *("prompt", "stop_token_ids", "ignore_eos"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "priority"),
    *("skip_special_tokens", "add_special_tokens", "add_generation_prompt", "continue_final_message"),
}
UNKNOWN_MIN_P = 0.05  # llama.cpp's default, which any server behind the OpenAI API may have
LOGGED = "logged "  # begins the id of a request from the user's file


class Examiner:
    def __init__(self, rescorer: Rescorer, template: Template | None, stores_logged_text: bool) -> None:
        """Without `template`, which has the tokenizer, the server cannot score a reply again."""
        self._rescorer, self._template, self._stores_logged_text = rescorer, template, stores_logged_text

    def records(
        self, requests: Sequence[Request], replies: Sequence[Reply], advance: Advance = unreported
    ) -> list[Record]:
        pairs = list(zip(requests, replies, strict=True))
        writings = {index: writing for index, pair in enumerate(pairs) if (writing := self._writing(*pair))}
        advance(len(pairs) - len(writings))
        rescored = dict(zip(writings, self._rescorer(list(writings.values()), advance), strict=True))
        records = []
        for index, (request, reply) in enumerate(pairs):
            record, texts = _described(request, reply), dict[str, Any]()
            if reply.refusal:
                record["is_refused"], texts["refusal"] = True, reply.refusal
            elif index in writings:
                self._add_rescored(record, texts, writings[index], rescored[index])
            else:
                self._add_own_logprobs(record, texts, request, reply)
            if not reply.refusal:
                self._add_problems(record, texts, request, reply)
            records.append(record | ({self._key_of_texts(request): texts} if texts else {}))
        return records

    def add_logged_response(
        self, record: Record, request: Request, reply: Reply, logged: LoggedRequest, context: int
    ) -> None:
        """It is scored after the prompt that the server has just made of its request, as far as `context` goes."""
        record["has_response"] = bool(logged.response)
        if not (self._template and logged.response and reply.prompt_tokens) or _constraint(request.body):
            return
        message, tokenizer = logged.response.get("message") or {}, self._template.tokenizer
        text = message.get("content") or logged.response.get("text")
        # Its reasoning came before it, in markup that is lost.
        if not isinstance(text, str) or reply.reasoning or message.get("reasoning_content") or message.get("reasoning"):
            return
        room = context - len(reply.prompt_tokens)
        if not (tokens := tokenizer.encode(text, add_special_tokens=False)[:room]):
            return
        writing = Writing(reply.prompt_tokens, tokens, Draw.of(request.body))
        (rescored,) = self._rescorer([writing])
        record["logged_response"] = rescoring.as_record(rescored.logprobs, rescored.margins, writing.draw)
        worst = rescoring.worst_tokens(writing, rescored, self._rescorer.tie, tokenizer)
        record.setdefault(self._key_of_texts(request), {})["logged_tokens"] = worst

    def _key_of_texts(self, request: Request) -> str:
        return PRIVATE if request.id.startswith(LOGGED) and not self._stores_logged_text else "texts"

    def _writing(self, request: Request, reply: Reply) -> Writing | None:
        if not (self._template and reply.tokens and reply.prompt_tokens) or _constraint(request.body):
            return None
        is_long = not request.is_chat and len(reply.prompt_tokens) >= LONG_PROMPT
        return Writing(reply.prompt_tokens, reply.tokens, Draw.of(request.body), TAIL if is_long else 0)

    def _add_rescored(self, record: Record, texts: Record, writing: Writing, rescored: Rescored) -> None:
        assert self._template
        record["likelihood"] = rescoring.as_record(rescored.logprobs, rescored.margins, writing.draw)
        if worst := rescoring.worst_tokens(writing, rescored, self._rescorer.tie, self._template.tokenizer):
            texts["tokens"] = worst
        if writing.prompt_tail:
            # It begins as the whole does, since many models need their first token.
            short = writing.prompt[:1] + writing.prompt[-TAIL - SHORT_CONTEXT : -TAIL]
            (alone,) = self._rescorer([Writing(short, writing.prompt[-TAIL:], Draw())])
            losses = np.nan_to_num(alone.logprobs.chosen - rescored.prompt_tail).clip(
                -draws.MAX_MARGIN, draws.MAX_MARGIN
            )
            record["context"] = {"mean": float(losses.mean()), "stderr": float(losses.std() / math.sqrt(TAIL))}

    def _add_own_logprobs(self, record: Record, texts: Record, request: Request, reply: Reply) -> None:
        """They show the sampler's faults. Of the model's, only a collapse can be seen."""
        prompt = "\n".join(map(corpus.content_of, request.body.get("messages", []))) or str(request.body.get("prompt"))
        if is_stuck(text := reply.reasoning + reply.text, prompt, reply.finish == "length"):
            record["is_stuck"], texts["stuck"] = True, text
        draw = Draw.of(request.body)
        if constraint := _constraint(request.body):
            record["unjudged"] = f"{constraint} constrains them"
        elif reply.logprobs is None:
            record["unjudged"] = "the server gave neither their tokens nor their logprobs"
        else:
            # They may be from before or after the temperature, so only what holds for both is tested.
            loosest = draw if draw.is_greedy else replace(draw, temperature=max(draw.temperature, 1), top_p=1, min_p=0)
            margins = draws.margins(reply.logprobs, loosest, None, list(map(hash, reply.pieces)))
            # A completion's lists are keyed by text, and are longer where the drawn token is not among the likeliest.
            is_plain = request.is_chat and draw == Draw(temperature=1.0)
            estimated = replace(draw, min_p=UNKNOWN_MIN_P) if is_plain else Draw()
            record["likelihood"] = rescoring.as_record(_without_last(reply.logprobs), margins, estimated)
            if places := rescoring.worst_places(margins, self._rescorer.tie):
                texts["tokens"] = [_own_token(reply, place, margins[place]) for place in places]

    def _add_problems(self, record: Record, texts: Record, request: Request, reply: Reply) -> None:
        is_logged, tokenizer = request.id.startswith(LOGGED), self._template.tokenizer if self._template else None
        problems = {Cause.WRONG_TEXT: exchange.text_problem(request, reply, tokenizer, is_logged)}
        if request.is_chat:
            problems[Cause.WRONG_PROMPT] = exchange.prompt_problem(request, reply, self._template, is_logged)
            problems[Cause.BAD_TOOL_CALL] = exchange.tool_problem(request, reply, must_call=bool(self._template))
        for cause, problem in problems.items():
            if problem:
                record.setdefault("problems", {})[cause] = problem.message
                shown = exchange.around_difference(problem.found, problem.expected)
                texts.setdefault("found", {})[cause] = list(shown)


def _described(request: Request, reply: Reply) -> Record:
    body = request.body
    roles = [message["role"] for message in body.get("messages", [])]
    features = {
        "chat": request.is_chat,
        "system": "system" in roles,
        "turns": "assistant" in roles,
        "tools": "tools" in body,
        "forced": body.get("tool_choice", "auto") not in ("auto", "none"),
        "called": bool(reply.tool_calls),
        "stream": bool(body.get("stream")),
        "sampled": not Draw.of(body).is_greedy,
    }
    return {
        "id": request.id,
        "is_logged": request.id.startswith(LOGGED),
        "features": [name for name, is_there in features.items() if is_there],
        "draw": str(Draw.of(body)),
        "positions": reply.prompt_length + len(reply.tokens or reply.pieces),
    }


def _constraint(body: Mapping[str, Any]) -> str | None:
    """The field by which the server may overrule the model."""
    is_strict = any(tool.get("function", {}).get("strict") for tool in body.get("tools", []))
    if is_strict or body.get("tool_choice", "auto") not in ("auto", "none"):
        return "tool_choice"
    others = [
        name for name, value in body.items() if name not in PLAIN_FIELDS and value not in ({}, [], {"type": "text"})
    ]
    return next(iter(others), None)


def _without_last(logprobs: Logprobs) -> Logprobs:
    """vLLM gives the last place of a chat's list to the drawn token, however unlikely that is."""
    kept = max(logprobs.top.shape[1] - 1, 1)
    return Logprobs(logprobs.top_ids[:, :kept], logprobs.top[:, :kept], logprobs.chosen)


def _own_token(reply: Reply, place: int, margin: float) -> Record:
    after = "".join(reply.pieces[:place][-rescoring.CONTEXT_TOKENS :])
    return {
        "place": place,
        "margin": round(float(margin), 2),
        "after": after,
        "token": reply.pieces[place],
        "likeliest": "",
    }
