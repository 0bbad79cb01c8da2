"""From the bytes of an OpenAI-style response, whole or streamed, to Replies."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from moecheck.engines.protocol import NO_TOKEN, Logprobs
from moecheck.engines.server.client import MAX_SHOWN, Rejected
from moecheck.engines.server.openai_replies import Step, has_alternatives, steps
from moecheck.engines.server.replies import require
from moecheck.engines.traffic import Reply, ToolCall
from moecheck.errors import NonFiniteReply, NoVerdict

Chunk = dict[str, Any]

GAVE_UP = ("abort", "error", "server_interrupted")


def read_replies(content: bytes, count: int) -> list[Reply]:
    """A whole response is read as a stream of one chunk."""
    replies = [Reply() for _ in range(count)]
    calls: list[dict[int, ToolCall]] = [defaultdict(ToolCall) for _ in replies]
    written: list[list[Step]] = [[] for _ in replies]
    for chunk in _chunks(content):
        _raise_error(chunk, has_begun=any(reply.text or reply.tokens for reply in replies))
        _add_prompt(replies[0], chunk)
        for choice in chunk.get("choices") or []:
            index = choice.get("index") or 0
            _add_choice(replies[index], calls[index], choice)
            written[index] += steps(choice)
    for reply, its_calls, its_steps in zip(replies, calls, written, strict=True):
        require(reply.finish not in GAVE_UP, f"gave up on the request ({reply.finish})")
        reply.tool_calls = list(its_calls.values())
        reply.prompt_length = len(reply.prompt_tokens) or reply.prompt_length
        if any(map(has_alternatives, its_steps)):
            reply.logprobs, reply.pieces = _own_logprobs(its_steps), [text for (text, _), _ in its_steps]
    return replies


def _chunks(content: bytes) -> Iterator[Chunk]:
    if content.lstrip().startswith(b"{"):
        yield json.loads(content)
        return
    events = [line.removeprefix(b"data:").strip() for line in content.splitlines() if line.startswith(b"data:")]
    require(events, "with neither JSON nor a stream")
    yield from (json.loads(event) for event in events if event != b"[DONE]")


def _raise_error(chunk: Chunk, has_begun: bool) -> None:
    """A stream has its status before its first token, so a refusal comes as an event."""
    if not chunk.get("error"):
        return
    text = str(chunk["error"])[:MAX_SHOWN]
    if "not JSON compliant" in text:
        raise NonFiniteReply("The server's logprobs were NaN, and it could not send them.")
    if has_begun:
        raise NoVerdict(f"The server broke off a reply: {text}")
    raise Rejected(f"The server answered with an error: {text}")


def _add_prompt(reply: Reply, chunk: Chunk) -> None:
    """vLLM and SGLang each have a place of their own for a chat's tokens."""
    of_sglang = chunk.get("sglext") or {}
    reply.prompt_tokens = chunk.get("prompt_token_ids") or of_sglang.get("input_ids") or reply.prompt_tokens
    if of_sglang.get("output_ids"):
        reply.tokens = of_sglang["output_ids"][0]
    reply.prompt_length = (chunk.get("usage") or {}).get("prompt_tokens") or reply.prompt_length


def _add_choice(reply: Reply, calls: dict[int, ToolCall], choice: Chunk) -> None:
    message = choice.get("message") or choice.get("delta") or {}
    reply.text += message.get("content") or choice.get("text") or ""
    reply.reasoning += message.get("reasoning_content") or message.get("reasoning") or ""
    reply.finish = choice.get("finish_reason") or reply.finish
    reply.prompt_tokens = choice.get("prompt_token_ids") or reply.prompt_tokens
    reply.tokens += choice.get("token_ids") or []
    for place, part in enumerate(message.get("tool_calls") or []):
        # A whole response may give all its calls one index.
        call = calls[part.get("index") or 0] if "delta" in choice else calls[place]
        function = part.get("function") or {}
        call.name += function.get("name") or ""
        arguments = function.get("arguments") or ""
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)


def _own_logprobs(written: list[Step]) -> Logprobs:
    width = max(len(alternatives) for _, alternatives in written)
    top = np.full((len(written), width), -np.inf, np.float32)
    for row, (_, alternatives) in enumerate(written):
        top[row, : len(alternatives)] = sorted((_number(value) for _, value in alternatives), reverse=True)
    chosen = np.array([_number(value) for (_, value), _ in written], np.float32)
    listed = ~np.isneginf(top[:, 0])  # part of a character may come with no list
    top[~listed, 0] = chosen[~listed]
    return Logprobs(np.full(top.shape, NO_TOKEN), top, chosen)


def _number(value: float | None) -> float:
    return math.nan if value is None else value
