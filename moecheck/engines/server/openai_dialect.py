"""The requests of the OpenAI API. What a server takes of them is found by trying."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import anyio

from moecheck.config.target import SERVED_MODEL, Target
from moecheck.engines.protocol import ChatPrompt, GenerateRequest
from moecheck.engines.server.client import HttpError, Missing, NotJson, Overloaded, Rejected
from moecheck.engines.server.dialect import NO_PENALTIES, Dialect, sampling, stops
from moecheck.engines.server.facts import Facts
from moecheck.engines.server.openai_replies import has_alternatives, read_completion, steps
from moecheck.engines.server.openai_url import CHAT, COMPLETIONS, address_of, is_meant_for_openai_key
from moecheck.engines.server.replies import Completion
from moecheck.errors import NonFiniteReply, UsageError
from moecheck.progress import say

TRIAL = GenerateRequest([], 1, text="The ferry was late, so")
TRIAL_TOKENS = 4  # for logprobs: a server may send none for part of a character
# Otherwise the server's or the model's defaults decide. The last two are vLLM's and llama.cpp's own.
NEUTRAL = (NO_PENALTIES, {"repetition_penalty": 1.0}, {"repeat_penalty": 1.0})
TOP_KS = (10, 5)  # OpenAI's completions give no more than 5
DISPENSABLE = ("stop", "seed")  # stop strings are cut from the reply anyway
MAX_MODELS_SHOWN = 8


@dataclass
class Endpoint:
    """What it takes."""

    path: str
    neutral: dict[str, float] = field(default_factory=dict)
    top_k: int = 0
    refused: set[str] = field(default_factory=set)


class OpenAI(Dialect):
    api_key_env = "OPENAI_API_KEY"
    checked_version = ""  # its log is not read for evidence, so no release is too new
    log_start, log_keywords = None, ()
    scoring_unsupported_reason = "the OpenAI API gives no logprobs of a given text; golden carries the comparison"
    # These only state what is expected.
    takes = frozenset({"backend", "quant", "dtype", "tp", "ep"})

    @staticmethod
    def load_model(target: Target) -> None:
        """No file is needed."""

    @classmethod
    def key_variables(cls, url: str) -> list[str]:
        return [cls.api_key_env] if is_meant_for_openai_key(url) else []

    @staticmethod
    def client_url(url: str) -> str:
        return address_of(url).origin

    @staticmethod
    def arguments(target: Target) -> list[str]:
        raise NotImplementedError("moecheck starts no such server")

    @property
    def files(self) -> None:
        """No file is needed."""

    async def describe(self) -> Facts:
        address = address_of(str(self.target.url))
        self._room = anyio.CapacityLimiter(self.target.server.concurrency)
        listed = await self._listed_models(address.prefix)
        self._name = served = self._chosen_model(listed)
        self.is_listed = self._name in listed
        self.endpoints: dict[str, Endpoint] = {}
        self.refusals: dict[str, str] = {}
        for name in address.endpoints:
            endpoint = Endpoint(address.prefix + name)
            try:
                reply = await self._post(endpoint, self._body(endpoint, TRIAL))
            except (Missing, Rejected) as error:
                self.refusals[name] = str(error)
                continue
            if not self.is_listed:  # many servers answer to any name, and some then give their own
                served = str(reply.get("model") or served).removesuffix("@main")
            await self._find_options(endpoint)
            self.endpoints[name] = endpoint
        if not self.endpoints:
            models = f"It lists {_some(listed)}. " if listed and not self.is_listed else ""
            reasons = "\n".join(self.refusals.values())
            raise UsageError(
                f"The server takes no prompt for '{self._name}'. {models}Check --url and --model.\n{reasons}"
            )
        return Facts(model=served, name=self._name, lines=[self._summary()])

    def read_log(self, log: str, facts: Facts) -> None:
        """Its form is not known."""

    def api_path(self, endpoint: str) -> str:
        return address_of(str(self.target.url)).prefix + endpoint

    def api_fields(self, endpoint: str, cache_key: str) -> dict[str, Any]:
        neutral = self.endpoints[endpoint].neutral if endpoint in self.endpoints else {}
        return {"model": self._name, "temperature": 1.0, **neutral}

    async def complete(self, batch: Sequence[GenerateRequest], top_k: int = 0) -> list[Completion]:
        """One request for each prompt, all at once: not every server takes a list."""
        requests = [asyncio.ensure_future(self._complete(request, top_k)) for request in batch]
        try:
            return await asyncio.gather(*requests)
        finally:
            for request in requests:
                request.cancel()

    async def speculate(self, request: GenerateRequest) -> tuple[Completion, int]:
        raise NotImplementedError("the check is skipped")

    async def _listed_models(self, prefix: str) -> list[str]:
        with suppress(Missing, HttpError, NotJson, KeyError, TypeError):
            reply = await self.client.json(f"{prefix}/models")
            return [str(model["id"]) for model in (reply if isinstance(reply, list) else reply["data"])]
        return []

    def _chosen_model(self, listed: list[str]) -> str:
        """A server may list its model by a path, of which --model need give only the end."""
        asked = self.target.model
        if asked == SERVED_MODEL:
            if len(listed) == 1:
                return listed[0]
            models = f"several models ({_some(listed)})" if listed else "no model"
            raise UsageError(f"The server lists {models}. Name one with --model, or check --url.")
        alike = [name for name in listed if PurePath(name).name == self.target.portable()["model"]]
        return alike[0] if asked not in listed and len(alike) == 1 else asked

    async def _find_options(self, endpoint: Endpoint) -> None:
        for fields in NEUTRAL:
            with suppress(HttpError):
                await self._post(endpoint, self._body(endpoint, TRIAL) | fields)
                endpoint.neutral |= fields
        for top_k in TOP_KS:
            try:
                reply = await self._post(endpoint, self._body(endpoint, TRIAL, top_k) | {"max_tokens": TRIAL_TOKENS})
                found = steps(reply["choices"][0])
                has_them = any(has_alternatives(step) or step[0][1] is None for step in found)
            except NonFiniteReply:  # which is for golden to fail
                has_them = True
            except HttpError:
                continue
            endpoint.top_k = top_k if has_them else 0
            return

    async def _complete(self, request: GenerateRequest, top_k: int) -> Completion:
        is_raw = isinstance(request.text, str) and COMPLETIONS in self.endpoints
        endpoint = self.endpoints[COMPLETIONS if is_raw else CHAT]
        top_k = top_k if endpoint.top_k else 0
        body = self._body(endpoint, request, min(top_k, endpoint.top_k))
        try:
            reply = await self._post(endpoint, body)
        except Rejected:
            if not (suspects := body.keys() & DISPENSABLE):
                raise
            reply = await self._post(endpoint, {key: value for key, value in body.items() if key not in suspects})
            endpoint.refused |= suspects
        return read_completion(reply, request, top_k)

    def _body(self, endpoint: Endpoint, request: GenerateRequest, top_k: int = 0) -> dict[str, Any]:
        prompt = request.text
        body = {"model": self._name, "max_tokens": request.max_tokens, **sampling(request), **endpoint.neutral}
        if stop := stops(request):
            body["stop"] = stop
        if not endpoint.path.endswith(CHAT):
            body |= {"prompt": prompt, **({"logprobs": top_k} if top_k else {})}
        else:
            body |= _chat_fields(prompt) | ({"logprobs": True, "top_logprobs": top_k} if top_k else {})
        return {key: value for key, value in body.items() if key not in endpoint.refused}

    async def _post(self, endpoint: Endpoint, body: dict[str, Any]) -> dict[str, Any]:
        """If the server is overloaded, this request and all later ones wait until they are alone."""
        while True:
            async with self._room:
                is_alone = self._room.total_tokens == 1
                try:
                    reply = await self.client.json(endpoint.path, body)
                    break
                except Overloaded:
                    if is_alone or not self.endpoints:
                        raise
                    if self._room.total_tokens > 1:
                        say("The server does not keep up, so it gets one request at a time.")
                    self._room.total_tokens = 1
        if reply.get("error") and not reply.get("choices"):
            raise Rejected(f"The server answered {endpoint.path} with an error: {str(reply['error'])[:400]}")
        return reply

    def _summary(self) -> str:
        return "; ".join(
            f"{name} answers, with {f'the top {endpoint.top_k}' if endpoint.top_k else 'no'} logprobs"
            for name, endpoint in self.endpoints.items()
        )


def _chat_fields(prompt: str | ChatPrompt | None) -> dict[str, Any]:
    if not isinstance(prompt, ChatPrompt):
        return {"messages": [{"role": "user", "content": prompt}]}
    if prompt.template_args:
        return {"messages": prompt.messages, "chat_template_kwargs": prompt.template_args}
    return {"messages": prompt.messages}


def _some(names: list[str]) -> str:
    return ", ".join(names[:MAX_MODELS_SHOWN]) + (", ..." if len(names) > MAX_MODELS_SHOWN else "")
