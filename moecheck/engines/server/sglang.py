"""SGLang. It reports the backend that it resolved, but a layer may still take Triton without a word."""

from collections.abc import Sequence
from typing import Any

from moecheck.agent_client.folder import PLUGINS
from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest, Logprobs, ScoreRequest
from moecheck.engines.server import sglang_log
from moecheck.engines.server.agent.engine import ServerWithAgent
from moecheck.engines.server.dialect import (
    NO_PENALTIES,
    WITH_AN_AGENT,
    Dialect,
    chosen_quant,
    flags,
    sampling,
    several,
    stops,
)
from moecheck.engines.server.facts import Facts
from moecheck.engines.server.openai_url import CHAT
from moecheck.engines.server.replies import Completion, NoLogprobs, Position, as_logprobs, finish_of, require

DTYPES = {"half": "float16", "float": "float32", "auto": None}


def open_engine(target: Target) -> ServerWithAgent:
    return ServerWithAgent(target, Sglang)


class Sglang(Dialect):
    program = ("sglang", "serve")
    api_key_env = "SGLANG_API_KEY"
    checked_version = "1.0.1"
    log_start, log_keywords = sglang_log.FIRST_LINE, sglang_log.KEYWORDS
    takes = WITH_AN_AGENT | {"revision", "backend", "quant", "dtype", "device", "tp", "ep", "trust_remote_code"}
    plugin = PLUGINS["sglang"]
    memory_flag = "--mem-fraction-static"
    scores_in_one_request = True
    neutral = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0} | NO_PENALTIES

    @staticmethod
    def arguments(target: Target) -> list[str]:
        return flags(
            {
                "--model-path": target.model,
                "--revision": target.revision,
                "--moe-runner-backend": target.backend,
                "--quantization": chosen_quant(target),
                "--dtype": target.dtype,
                "--device": target.device,
                "--tp-size": several(target.tp) or several(target.ep),
                "--ep-size": several(target.ep),
                "--trust-remote-code": target.trust_remote_code,
            }
        )

    async def describe(self) -> Facts:
        info = await self.client.json("/server_info")
        scheduler, *_ = info.get("internal_states") or [{}]
        return Facts(
            # Not from server_info, which does not follow an update of the weights.
            model=(await self.client.json("/model_info"))["model_path"],
            version=info.get("version"),
            context_length=info.get("max_req_input_len") or info.get("context_length"),
            slots=scheduler.get("effective_max_running_requests_per_dp") or info.get("max_running_requests"),
            name=info.get("served_model_name"),
            kv_cache_tokens=info.get("max_total_num_tokens"),
            dtype=DTYPES.get(info["dtype"], info["dtype"]),
            quant=info["quantization"],
            kv_cache=info["kv_cache_dtype"],
            device=info.get("device"),
            tp=info["tp_size"],
            ep=info["ep_size"],
            speculative=info["speculative_algorithm"],
            backend_setting=info["moe_runner_backend"],
        )

    def read_log(self, log: str, facts: Facts) -> None:
        sglang_log.read(log, facts, self.stored)

    def api_fields(self, endpoint: str, cache_key: str) -> dict[str, Any]:
        asking = ["return_input_ids_in_sglext", "return_output_ids_in_sglext"] if endpoint == CHAT else []
        key = {"extra_key": cache_key} if cache_key else {}
        return super().api_fields(endpoint, cache_key) | dict.fromkeys(asking or ["return_token_ids"], True) | key

    @staticmethod
    def is_backend(asked: str, seen: str) -> bool:
        return sglang_log.is_backend(asked, seen)

    @staticmethod
    def backend_of_kernel(name: str) -> str | None:
        return name.partition(" on ")[2] or None

    async def score(self, batch: Sequence[ScoreRequest], top_k: int) -> list[Logprobs]:
        body = {
            "input_ids": [request.tokens for request in batch],
            "sampling_params": {"temperature": 0.0, "max_new_tokens": 0},
            "return_logprob": True,
            "top_logprobs_num": top_k,
            # The entry at the start is empty.
            "logprob_start_len": [request.first - 1 for request in batch],
        }
        replies = await self._post(body)
        return [
            _logprobs(reply["meta_info"], "input", request.tokens[request.first :], top_k)
            for reply, request in zip(replies, batch, strict=True)
        ]

    async def complete(self, batch: Sequence[GenerateRequest], top_k: int = 0) -> list[Completion]:
        return [_completion(reply, top_k) for reply in await self._generate(batch, top_k)]

    async def speculate(self, request: GenerateRequest) -> tuple[Completion, int]:
        (reply,) = await self._generate([request], 0)
        completion, verified = _completion(reply, 0), reply["meta_info"].get("spec_verify_ct")
        return completion, verified + 1 if verified else len(completion.tokens)

    async def _generate(self, batch: Sequence[GenerateRequest], top_k: int) -> list[dict[str, Any]]:
        first = batch[0]
        settings = {"max_new_tokens": first.max_tokens, "stop": stops(first), "ignore_eos": bool(top_k)}
        body = {
            "input_ids": [request.prompt for request in batch],
            "sampling_params": self.neutral | sampling(first, "sampling_seed") | settings,
            **({"return_logprob": True, "top_logprobs_num": top_k} if top_k else {}),
            **({"rid": [f"{first.name}-{index}" for index in range(len(batch))]} if first.name else {}),
        }
        return await self._post(body)

    async def _post(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        return await self.client.json("/generate", body | ({"extra_key": self.cache_salt} if self.cache_salt else {}))


def _completion(reply: dict[str, Any], top_k: int) -> Completion:
    info, tokens = reply["meta_info"], list(reply["output_ids"])
    logprobs = _logprobs(info, "output", tokens, top_k) if top_k else None
    return Completion(tokens, finish_of(info["finish_reason"]["type"]), logprobs)


def _logprobs(info: dict[str, Any], side: str, tokens: list[int], top_k: int) -> Logprobs:
    """Each entry is [logprob, id, text]."""
    require(info.get(f"{side}_top_logprobs"), f"sent no {side} logprobs", NoLogprobs)
    start = 1 if side == "input" else 0
    chosen, tops = info[f"{side}_token_logprobs"][start:], info[f"{side}_top_logprobs"][start:]
    # In a prompt, SGLang gives the vocabulary's last token the id 0, though the logprob is that token's.
    is_alike = all(entry[1] in (token, 0) for entry, token in zip(chosen, tokens, strict=False))
    require(is_alike and len(chosen) == len(tokens), "sent the logprobs of other tokens")
    positions: list[Position] = [
        ([(id, value) for value, id, _ in top], entry[0]) for top, entry in zip(tops, chosen, strict=True)
    ]
    return as_logprobs(positions, top_k, len(tokens))
