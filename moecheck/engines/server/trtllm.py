"""TensorRT-LLM. It gives logprobs only for tokens that it writes, and keys them by text."""

import re
from collections.abc import Sequence
from typing import Any

from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server.dialect import OPTIONS_FILE, Dialect, Facts, flags, in_order, sampling, several, stops
from moecheck.engines.server.engine import ServerEngine
from moecheck.engines.server.log import last_value
from moecheck.engines.server.replies import Completion, Entry, as_logprobs, finish_of, require
from moecheck.errors import UsageError

FALLBACK = re.compile(r"^.*(?:Using (\w+)FusedMoE instead|[Ff]alling back to (\w+)FusedMoE).*", re.MULTILINE)


def open_engine(target: Target) -> ServerEngine:
    return ServerEngine(target, Trtllm)


class Trtllm(Dialect):
    program = ("trtllm-serve",)
    api_key_env = "TRTLLM_API_KEY"
    log_start = "TensorRT LLM version:"
    scoring_obstacle = "TensorRT-LLM's server gives no prompt logprobs; golden carries the comparison"
    # It takes the quantization from the checkpoint, so --quant only states what is expected.
    takes = frozenset({"revision", "backend", "quant", "dtype", "tp", "ep", "trust_remote_code"})

    @staticmethod
    def arguments(target: Target) -> list[str]:
        if any(word.partition("=")[0] in ("--config", "--extra_llm_api_options") for word in target.server.args):
            raise UsageError("moecheck writes trtllm-serve's --config file. Put its content under server.options.")
        return [target.model] + flags(
            {
                "--hf_revision": target.revision,
                "--tp_size": several(target.tp) or several(target.ep),
                "--ep_size": several(target.ep),
                "--trust_remote_code": target.trust_remote_code,
                "--config": OPTIONS_FILE if Trtllm.options(target) else None,
            }
        )

    @staticmethod
    def options(target: Target) -> dict[str, Any]:
        options: dict[str, Any] = target.server.options | ({"dtype": target.dtype} if target.dtype else {})
        if target.backend:
            options["moe_config"] = (options.get("moe_config") or {}) | {"backend": target.backend}
        return options

    async def describe(self) -> Facts:
        name = (await self.client.json("/v1/models"))["data"][0]["id"]
        drafter = (self.target.server.options.get("speculative_config") or {}).get("decoding_type")
        version = (await self.client.json("/version"))["version"]
        return Facts(model=name, name=name, version=version, speculative=drafter)

    def read_log(self, log: str, facts: Facts) -> None:
        fallbacks = list(FALLBACK.finditer(log))
        facts.lines += [line[0] for line in fallbacks]
        facts.backends = [(line[1] or line[2]).upper() for line in fallbacks]
        arguments = last_value(r"LLM Args:\n(.*)", log) or ""
        facts.backend_setting = last_value(r"moe_config=MoeConfig\(backend='(\w+)'", arguments)
        facts.dtype = last_value(r"(?<!, )\bdtype='(b?float\d+)'", arguments)
        facts.speculative = last_value(r"speculative_config=(\w+)DecodingConfig", arguments) or facts.speculative
        for fact, name in (("tp", "tensor_parallel_size"), ("ep", "moe_expert_parallel_size")):
            if size := last_value(rf"\b{name}=(\d+)", arguments):
                setattr(facts, fact, int(size))

    async def complete(self, batch: Sequence[GenerateRequest], top_k: int = 0) -> list[Completion]:
        return [self._completion(choice, top_k) for choice in await self._choices(batch, top_k)]

    async def speculate(self, request: GenerateRequest) -> tuple[Completion, int]:
        (choice,) = await self._choices([request], 0)
        completion = self._completion(choice, 0)
        return completion, round(len(completion.tokens) / (choice.get("avg_decoded_tokens_per_iter") or 1))

    async def _choices(self, batch: Sequence[GenerateRequest], top_k: int) -> list[dict[str, Any]]:
        """Any field that the server does not know is refused."""
        first = batch[0]
        body = {
            "model": self.facts.name,
            "prompt": [request.prompt for request in batch],
            "max_tokens": first.max_tokens,
            "stop": stops(first),
            "detokenize": False,  # so that it sends ids
            **sampling(first),
            **({"logprobs": top_k, "ignore_eos": True} if top_k else {}),
        }
        return in_order((await self.client.json("/v1/completions", body))["choices"], len(batch))

    def _completion(self, choice: dict[str, Any], top_k: int) -> Completion:
        tokens, finish = list(choice["token_ids"]), finish_of(choice["finish_reason"])
        if not top_k:
            return Completion(tokens, finish)
        logprobs = choice.get("logprobs") or {}
        require(logprobs.get("top_logprobs"), "sent no logprobs")
        rows = zip(logprobs["top_logprobs"], tokens, logprobs["token_logprobs"], strict=True)
        positions = [(self._with_ids(by_text, (token, value)), value) for by_text, token, value in rows]
        require(any(len(by_text) > 1 for by_text in logprobs["top_logprobs"]), "sent one logprob a token")
        return Completion(tokens, finish, as_logprobs(positions, top_k, len(tokens), may_be_short=True))

    def _with_ids(self, by_text: dict[str, float], chosen: Entry) -> list[Entry]:
        """Tokens with one text overwrite each other, so the list is sure only down to the first such text."""
        entries: list[Entry] = []
        for text, value in by_text.items():
            ids = self.file_tokenizer.ids_by_text.get(text, [])
            if chosen[0] in ids and chosen[1] == value:
                entries.append(chosen)
            elif len(ids) == 1:
                entries.append((ids[0], value))
            else:
                break
        return entries or [chosen]
