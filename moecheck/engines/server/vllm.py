"""vLLM. Only its log and its agent say which MoE backend ran: its endpoints repeat what was asked for."""

import re
from collections.abc import Sequence
from typing import Any

from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest, Logprobs, ScoreRequest
from moecheck.engines.server import vllm_backends, vllm_log
from moecheck.engines.server.agent.folder import Plugin
from moecheck.engines.server.agent.injection import InjectableServer
from moecheck.engines.server.dialect import (
    NO_PENALTIES,
    WITH_AN_AGENT,
    Dialect,
    chosen_quant,
    flags,
    in_order,
    sampling,
    several,
    stops,
)
from moecheck.engines.server.facts import Facts
from moecheck.engines.server.replies import Completion, Position, as_logprobs, finish_of, require
from moecheck.errors import UsageError

ACCEPTED = re.compile(r"^vllm:spec_decode_num_accepted_tokens_total(?:\{.*\})? (\S+)$", re.MULTILINE)
# Otherwise the model's generation_config.json decides these.
NEUTRAL = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0} | NO_PENALTIES


def open_engine(target: Target) -> InjectableServer:
    return InjectableServer(target, Vllm)


class Vllm(Dialect):
    program = ("vllm", "serve")
    api_key_env = "VLLM_API_KEY"
    checked_version = "0.36.0"
    log_start, log_keywords = vllm_log.FIRST_LINE, vllm_log.KEYWORDS
    takes = WITH_AN_AGENT | {"revision", "backend", "quant", "dtype", "tp", "ep", "trust_remote_code"}
    plugin = Plugin("vllm", "vllm.general_plugins", "VLLM_PLUGINS")
    memory_flag = "--gpu-memory-utilization"

    @staticmethod
    def arguments(target: Target) -> list[str]:
        if target.ep > 1 and target.ep % target.tp:
            raise UsageError("vLLM spreads the experts over all ranks, so --ep must be a multiple of --tp.")
        data_ranks = target.ep // target.tp if target.tp > 1 else 1
        return [target.model] + flags(
            {
                "--revision": target.revision,
                "--moe-backend": target.backend,
                "--quantization": chosen_quant(target),
                "--dtype": target.dtype,
                "--tensor-parallel-size": several(target.tp) or several(target.ep),
                "--data-parallel-size": several(data_ranks),
                "--enable-expert-parallel": target.ep > 1,
                "--trust-remote-code": target.trust_remote_code,
            }
        )

    async def describe(self) -> Facts:
        model = (await self.client.json("/v1/models"))["data"][0]
        return Facts(
            model=model["root"],
            name=model["id"],
            context_length=model["max_model_len"],
            version=(await self.client.json("/version"))["version"],
            speculative=None if await self._accepted() is None else "on",
        )

    def read_log(self, log: str, facts: Facts) -> None:
        vllm_log.read(log, facts)

    @staticmethod
    def is_backend(asked: str, seen: str) -> bool:
        return vllm_backends.is_backend(asked, seen)

    @staticmethod
    def backend_of_kernel(name: str) -> str | None:
        return vllm_backends.backend_of_class(name)

    async def score(self, batch: Sequence[ScoreRequest], top_k: int) -> list[Logprobs]:
        body = {"temperature": 0.0, "max_tokens": 1, "prompt_logprobs": top_k}
        choices = await self._choices([request.tokens for request in batch], body)
        return [_prompt_logprobs(*pair, top_k) for pair in zip(choices, batch, strict=True)]

    async def complete(self, batch: Sequence[GenerateRequest], top_k: int = 0) -> list[Completion]:
        first = batch[0]
        body = NEUTRAL | sampling(first) | {"max_tokens": first.max_tokens, "stop": stops(first)}
        body |= {"logprobs": top_k, "ignore_eos": True, "return_tokens_as_token_ids": True} if top_k else {}
        body |= {"request_id": first.name} if first.name else {}
        choices = await self._choices([request.prompt for request in batch], body | {"return_token_ids": True})
        return [_completion(choice, top_k) for choice in choices]

    async def speculate(self, request: GenerateRequest) -> tuple[Completion, int]:
        before = await self._accepted() or 0
        (completion,) = await self.complete([request])
        return completion, len(completion.tokens) - ((await self._accepted() or 0) - before)

    async def _choices(self, prompts: list[list[int]], body: dict[str, Any]) -> list[dict[str, Any]]:
        body = body | ({"cache_salt": self.cache_salt} if self.cache_salt else {})
        reply = await self.client.json("/v1/completions", {"model": self.facts.name, "prompt": prompts, **body})
        return in_order(reply["choices"], len(prompts))

    async def _accepted(self) -> int | None:
        """The counter exists only on a server that drafts."""
        try:
            counts = ACCEPTED.findall((await self.client.fetch("/metrics")).decode(errors="replace"))
        except UsageError:  # a gateway may hide it
            return None
        return round(sum(map(float, counts))) if counts else None


def _prompt_logprobs(choice: dict[str, Any], request: ScoreRequest, top_k: int) -> Logprobs:
    require(choice.get("prompt_logprobs"), "sent no prompt logprobs")
    positions: list[Position] = [
        ([(int(id), entry["logprob"]) for id, entry in entries.items()], entries[str(token)]["logprob"])
        for entries, token in list(zip(choice["prompt_logprobs"], request.tokens, strict=True))[request.first :]
    ]
    return as_logprobs(positions, top_k, len(request.tokens) - request.first)


def _completion(choice: dict[str, Any], top_k: int) -> Completion:
    tokens, finish = list(choice["token_ids"]), finish_of(choice["finish_reason"])
    if not top_k:
        return Completion(tokens, finish)
    require(logprobs := choice.get("logprobs") or {}, "sent no logprobs")
    positions: list[Position] = [
        ([(int(name.removeprefix("token_id:")), value) for name, value in entries.items()], chosen)
        for entries, chosen in zip(logprobs["top_logprobs"], logprobs["token_logprobs"], strict=True)
    ]
    return Completion(tokens, finish, as_logprobs(positions, top_k, len(tokens)))
