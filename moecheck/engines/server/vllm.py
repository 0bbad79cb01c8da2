"""vLLM. Only its log and its agent say which MoE backend ran: its endpoints repeat what was asked for."""

import re
from collections.abc import Sequence
from typing import Any

from moecheck.agent_client.folder import PLUGINS
from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest, Logprobs, ScoreRequest
from moecheck.engines.server import vllm_backends, vllm_log
from moecheck.engines.server.agent.engine import ServerWithAgent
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
from moecheck.engines.server.replies import Completion, NoLogprobs, Position, as_logprobs, finish_of, require
from moecheck.errors import UsageError

ACCEPTED = re.compile(r"^vllm:spec_decode_num_accepted_tokens_total(?:\{.*\})? (\S+)$", re.MULTILINE)
CACHE_CONFIG = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)


def open_engine(target: Target) -> ServerWithAgent:
    return ServerWithAgent(target, Vllm)


class Vllm(Dialect):
    program = ("vllm", "serve")
    api_key_env = "VLLM_API_KEY"
    checked_version = "0.36.0"
    log_start, log_keywords = vllm_log.FIRST_LINE, vllm_log.KEYWORDS
    takes = WITH_AN_AGENT | {"revision", "backend", "quant", "dtype", "tp", "ep", "trust_remote_code"}
    plugin = PLUGINS["vllm"]
    memory_flag = "--gpu-memory-utilization"
    # With a prefix cache, a hybrid model asserts that it has a recurrent layer, and the cut may have left none.
    cut_audit_args = ("--no-enable-prefix-caching",)
    scores_in_one_request = True
    neutral = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0} | NO_PENALTIES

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
        metrics = await self._metrics()
        return Facts(
            model=model["root"],
            name=model["id"],
            context_length=model["max_model_len"],
            version=(await self.client.json("/version"))["version"],
            speculative="on" if ACCEPTED.search(metrics) else None,  # the counter exists only on a server that drafts
            kv_cache_tokens=_kv_cache_tokens(metrics),
        )

    def read_log(self, log: str, facts: Facts) -> None:
        vllm_log.read(log, facts)

    def api_fields(self, endpoint: str, cache_key: str) -> dict[str, Any]:
        salt = {"cache_salt": cache_key} if cache_key else {}
        return super().api_fields(endpoint, cache_key) | {"return_token_ids": True} | salt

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
        body = self.neutral | sampling(first) | {"max_tokens": first.max_tokens, "stop": stops(first)}
        body |= {"logprobs": top_k, "ignore_eos": True, "return_tokens_as_token_ids": True} if top_k else {}
        body |= {"request_id": first.name} if first.name else {}
        choices = await self._choices([request.prompt for request in batch], body | {"return_token_ids": True})
        return [_completion(choice, top_k) for choice in choices]

    async def speculate(self, request: GenerateRequest) -> tuple[Completion, int]:
        before = await self._accepted()
        (completion,) = await self.complete([request])
        return completion, len(completion.tokens) - (await self._accepted() - before)

    async def _choices(self, prompts: list[list[int]], body: dict[str, Any]) -> list[dict[str, Any]]:
        body = body | ({"cache_salt": self.cache_salt} if self.cache_salt else {})
        reply = await self.client.json("/v1/completions", {"model": self.facts.name, "prompt": prompts, **body})
        return in_order(reply["choices"], len(prompts))

    async def _accepted(self) -> int:
        return round(sum(map(float, ACCEPTED.findall(await self._metrics()))))

    async def _metrics(self) -> str:
        try:
            return (await self.client.fetch("/metrics")).decode(errors="replace")
        except UsageError:  # a gateway may hide it
            return ""


def _kv_cache_tokens(metrics: str) -> int | None:
    """Of all data-parallel engines together."""
    engines = [dict(re.findall(r'(\w+)="(\d+)"', labels)) for labels in CACHE_CONFIG.findall(metrics)]
    return sum(int(each.get("num_gpu_blocks", 0)) * int(each.get("block_size", 0)) for each in engines) or None


def _prompt_logprobs(choice: dict[str, Any], request: ScoreRequest, top_k: int) -> Logprobs:
    require(choice.get("prompt_logprobs"), "sent no prompt logprobs", NoLogprobs)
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
