"""Sending requests through a server's OpenAI-style endpoints, with a given number in flight."""

from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from itertools import groupby
from typing import Any

import anyio

from moecheck.engines.server.api_replies import read_replies
from moecheck.engines.server.client import Missing, Rejected
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.feeding import MAX_CONNECTIONS
from moecheck.engines.server.openai_url import CHAT, COMPLETIONS
from moecheck.engines.traffic import Reply, Request
from moecheck.progress import Advance

MAX_PROMPTS = 1024  # in one request: vLLM refuses more


def send(dialect: Dialect, requests: Sequence[Request], in_flight: int, top_k: int, advance: Advance) -> list[Reply]:
    """With `top_k`, the replies have the server's own logprobs, if it gives them."""
    connections = anyio.Semaphore(min(in_flight, MAX_CONNECTIONS))

    async def when_there_is_room(group: list[Request]) -> list[Reply]:
        async with connections:
            return await _exchange(dialect, group, top_k)

    groups = _alike(requests) if in_flight >= len(requests) else ([request] for request in requests)
    running = [dialect.client.submit(when_there_is_room, group) for group in groups]
    try:
        for future in as_completed(running):
            advance(len(future.result()))
        return [reply for future in running for reply in future.result()]
    finally:
        for future in reversed(running):  # or each one's end would let the next be sent
            future.cancel()


def _alike(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Neighbours that differ only in their tokens go as one request, and so arrive together."""

    def settings(request: Request) -> object:
        if not isinstance(request.body.get("prompt"), list) or request.body.get("stream"):
            return request.id
        return request.cache_key, {**request.body, "prompt": None}

    for _, neighbours in groupby(requests, settings):
        group = list(neighbours)
        yield from (group[start : start + MAX_PROMPTS] for start in range(0, len(group), MAX_PROMPTS))


async def _exchange(dialect: Dialect, group: list[Request], top_k: int) -> list[Reply]:
    first = group[0]
    endpoint = CHAT if first.is_chat else COMPLETIONS
    body = dialect.api_fields(endpoint, first.cache_key) | dict(first.body)
    if len(group) > 1:
        body["prompt"] = [request.body["prompt"] for request in group]
    attempts = [body | _asking_for_logprobs(first, top_k), body] if top_k else [body]
    for attempt in attempts:
        try:
            return read_replies(await dialect.client.fetch(dialect.api_path(endpoint), attempt), len(group))
        except (Rejected, Missing) as error:
            refusal = str(error)
    return [Reply(refusal=refusal) for _ in group]


def _asking_for_logprobs(request: Request, top_k: int) -> dict[str, Any]:
    return {"logprobs": True, "top_logprobs": top_k} if request.is_chat else {"logprobs": top_k}
