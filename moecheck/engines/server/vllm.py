"""vLLM. Only its log says which MoE backend ran: its endpoints repeat what was asked for."""

import re
from collections.abc import Sequence
from typing import Any

from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest, Logprobs, ScoreRequest
from moecheck.engines.server.dialect import Dialect, Facts, chosen_quant, flags, in_order, sampling, several, stops
from moecheck.engines.server.engine import ServerEngine
from moecheck.engines.server.log import last_value
from moecheck.engines.server.replies import Completion, Position, as_logprobs, finish_of, require
from moecheck.errors import UsageError

FORMATS = "Unquantized|Fp8|NvFp4|Mxfp4|MxFp8|W4A8 Int8|W4A8|Int8|WNA16"
BACKEND_LINE = re.compile(rf"Using '?([\w ]+?)'? ({FORMATS}|Humming) MoE backend.*")
# Words that the log adds to a backend's name for one of its variants.
VARIANTS = {"vllm", "rocm", "batched", "mxfp4", "mxfp8", "bf16", "fp8", "int4", "w8a8"}
ACCEPTED = re.compile(r"^vllm:spec_decode_num_accepted_tokens_total(?:\{.*\})? (\S+)$", re.MULTILINE)
# Otherwise the model's generation_config.json decides these.
NEUTRAL = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def open_engine(target: Target) -> ServerEngine:
    return ServerEngine(target, Vllm)


class Vllm(Dialect):
    program = ("vllm", "serve")
    api_key_env = "VLLM_API_KEY"
    log_start = "non-default args"
    takes = frozenset({"revision", "backend", "quant", "dtype", "tp", "ep", "trust_remote_code"})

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
        lines = list(BACKEND_LINE.finditer(log))
        facts.lines += [line[0] for line in lines]
        facts.expert_formats = [line[2] for line in lines]
        # Layers that a checkpoint leaves unquantized, such as an MTP head, choose a backend of their own.
        quantized = [line for line in lines if line[2] != "Unquantized"]
        facts.backends = ["humming" if line[2] == "Humming" else line[1] for line in quantized or lines]
        config = last_value(r"Initializing a V1 LLM engine.*", log) or ""
        settings = dict(re.findall(r" (\w+)=(?:torch\.)?([\w.-]+),", config)[::-1])
        facts.dtype = settings.get("dtype") or last_value(r"non-default args.*'dtype': '(b?float\d+)'", log)
        facts.speculative = last_value(r"SpeculativeConfig\(method='(\w+)'", config) or facts.speculative
        if config:
            facts.quant = settings["quantization"].replace("None", "none")
            facts.kv_cache, facts.device = settings.get("kv_cache_dtype"), settings.get("device_config")
            facts.tp = int(settings["tensor_parallel_size"])
        if ranks := last_value(r"\[EP Rank \d+/(\d+)\]", log):
            facts.ep = int(ranks)
        elif config and "'enable_expert_parallel': True" not in log and self.log_start in log:
            facts.ep = 1

    @staticmethod
    def is_backend(asked: str, seen: str) -> bool:
        wanted = [word for word in asked.lower().split("_") if word not in ("mega", "afp8")]
        extra = (VARIANTS | ({"triton"} if wanted == ["aiter"] else set())) - set(wanted)
        return "".join(wanted) == "".join(word for word in re.split("[ _]", seen.lower()) if word not in extra)

    async def score(self, batch: Sequence[ScoreRequest], top_k: int) -> list[Logprobs]:
        body = {"temperature": 0.0, "max_tokens": 1, "prompt_logprobs": top_k}
        choices = await self._choices([request.tokens for request in batch], body)
        return [_prompt_logprobs(*pair, top_k) for pair in zip(choices, batch, strict=True)]

    async def complete(self, batch: Sequence[GenerateRequest], top_k: int = 0) -> list[Completion]:
        first = batch[0]
        body = NEUTRAL | sampling(first) | {"max_tokens": first.max_tokens, "stop": stops(first)}
        body |= {"logprobs": top_k, "ignore_eos": True, "return_tokens_as_token_ids": True} if top_k else {}
        choices = await self._choices([request.prompt for request in batch], body | {"return_token_ids": True})
        return [_completion(choice, top_k) for choice in choices]

    async def speculate(self, request: GenerateRequest) -> tuple[Completion, int]:
        before = await self._accepted() or 0
        (completion,) = await self.complete([request])
        return completion, len(completion.tokens) - ((await self._accepted() or 0) - before)

    async def _choices(self, prompts: list[list[int]], body: dict[str, Any]) -> list[dict[str, Any]]:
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
