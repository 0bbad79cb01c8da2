"""llama.cpp. It has no prompt logprobs, so a text is scored by forcing one token at a time."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest, Logprobs, ScoreRequest, Tokenizer, Tokens
from moecheck.engines.server import llamacpp_log
from moecheck.engines.server.dialect import NO_PENALTIES, Dialect, flags, in_order, sampling, stops
from moecheck.engines.server.engine import ServerEngine
from moecheck.engines.server.facts import Facts
from moecheck.engines.server.llamacpp_tokenizer import ServerTokenizer
from moecheck.engines.server.replies import Completion, Position, as_logprobs, finish_of, require
from moecheck.errors import UsageError

CACHE_TYPES = {dtype: name for name, dtype in llamacpp_log.DTYPES.items()}
DEFAULTS = {"--parallel": 16, "--kv-unified": True, "--ctx-size": 32768, "--verbosity": 4, "--offline": True}
FINISHES = {"eos": "stop", "word": "stop", "limit": "length"}
FIELDS = ["index", "tokens", "content", "stop_type", "completion_probabilities", "timings"]
FORCE = 1000  # as a bias; the logprobs are from before it
WIDE_LIST = 1000


def open_engine(target: Target) -> ServerEngine:
    return ServerEngine(target, Llamacpp)


class Llamacpp(Dialect):
    program = ("llama-server",)
    api_key_env = "LLAMA_API_KEY"
    checked_version = "b9222"
    log_start, log_keywords = llamacpp_log.FIRST_LINE, llamacpp_log.KEYWORDS
    neutral = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0} | NO_PENALTIES
    # The quantization is the file's, so --quant only states what is expected.
    takes = frozenset({"backend", "quant", "dtype"})

    @staticmethod
    def load_model(target: Target) -> None:
        """The GGUF file has it all, and the server reads it."""

    @staticmethod
    def arguments(target: Target) -> list[str]:
        if not Path(target.model).is_file():
            raise UsageError(f"llama.cpp runs a GGUF file, and {target.model} is no file. Give one as the model.")
        cache = CACHE_TYPES.get(target.dtype or "")
        device = "none" if (target.backend or "").lower() == "cpu" else target.backend
        return flags(
            {
                "--model": target.model,
                "--device": device,
                "--fit": None if device in (None, "none") else "off",  # it moves experts to the CPU to make room
                "--cache-type-k": cache,
                "--cache-type-v": cache,
                "--flash-attn": "off" if cache == "f32" else None,  # it computes in 16 bits
            }
            | DEFAULTS
        )

    async def describe(self) -> Facts:
        self._props = props = await self.client.json("/props")
        size = (await self.client.json("/v1/models"))["data"][0]["meta"]
        self._embedding_values = size["n_vocab"] * size["n_embd"]
        bits = 8 * size["size"] / size["n_params"]
        drafter = props["default_generation_settings"]["params"].get("speculative.types", "none")
        return Facts(
            model=props["model_path"],
            version=props["build_info"],
            context_length=props["default_generation_settings"]["n_ctx"],
            slots=props["total_slots"],
            # It quantizes the activations too, to multiply them with quantized weights.
            presumed_activations="int8" if bits < 15 else None,
            speculative=None if drafter == "none" else drafter,
        )

    def read_log(self, log: str, facts: Facts) -> None:
        llamacpp_log.read(log, facts, self._embedding_values)

    @staticmethod
    def is_backend(asked: str, seen: str) -> bool:
        return seen.lower() in asked.lower().replace("none", "cpu").split(",")

    @property
    def files(self) -> None:
        """The GGUF file has it all."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return ServerTokenizer(self.client, self._props)

    @cached_property
    def end_tokens(self) -> set[int]:
        return set(self.tokenizer.encode(self._props["eos_token"], add_special_tokens=False)[-1:])

    async def score(self, batch: Sequence[ScoreRequest], top_k: int) -> list[Logprobs]:
        scored = []
        for request in batch:
            tokens, first = request.tokens, request.first
            # What an earlier request left in the cache would change the values.
            positions = [await self._forced(tokens[:i], tokens[i], top_k, i > first) for i in range(first, len(tokens))]
            scored.append(as_logprobs(positions, top_k, len(positions)))
        return scored

    async def complete(self, batch: Sequence[GenerateRequest], top_k: int = 0) -> list[Completion]:
        replies = await self._generate(batch, top_k)
        return [await self._completion(*pair, top_k) for pair in zip(replies, batch, strict=True)]

    async def speculate(self, request: GenerateRequest) -> tuple[Completion, int]:
        (reply,) = await self._generate([request], 0)
        completion = await self._completion(reply, request, 0)
        return completion, len(completion.tokens) - reply["timings"].get("draft_n_accepted", 0)

    async def _generate(self, batch: Sequence[GenerateRequest], top_k: int) -> list[dict[str, Any]]:
        first = batch[0]
        body = self.neutral | sampling(first) | {"n_predict": first.max_tokens, "stop": stops(first)}
        body |= {"n_probs": top_k, "ignore_eos": True, "cache_prompt": False} if top_k else {}
        reply = await self._post(body | {"prompt": [request.prompt for request in batch]})
        return in_order(reply if isinstance(reply, list) else [reply], len(batch))

    async def _completion(self, reply: dict[str, Any], request: GenerateRequest, top_k: int) -> Completion:
        tokens, finish = list(reply["tokens"]), finish_of(FINISHES.get(reply["stop_type"]))
        if not top_k:
            return Completion(tokens, finish)
        entries = [entry for entry in reply.get("completion_probabilities") or [] if entry["top_logprobs"]]
        require(entries or "\ufffd" in reply["content"], "sent no logprobs")
        known = _aligned(entries, tokens)
        positions: list[Position] = []
        for index, token in enumerate(tokens):
            top, chosen = known.get(index) or await self._forced(request.prompt + tokens[:index], token, top_k, False)
            likeliest, value = next(iter(top))
            if value is not None and chosen is not None and value > chosen and index in known:
                # ignore_eos bans the end tokens, so a likelier token than the greedy one is where it would have ended.
                logprobs = as_logprobs([*positions, (top, value)], top_k, index + 1)
                return Completion([*tokens[:index], likeliest], "stop", logprobs)
            positions.append((top, chosen))
        return Completion(tokens, finish, as_logprobs(positions, top_k, len(tokens)))

    async def _forced(self, prompt: Tokens, token: int, top_k: int, use_cache: bool) -> Position:
        """Part of a UTF-8 character gets no logprobs, or a 500. There a letter is forced, and the token looked up."""
        if token not in self._texts:
            self._texts[token] = (await self.client.json("/detokenize", {"tokens": [token]}))["content"]
        is_whole = "\ufffd" not in self._texts[token]
        body = {"prompt": prompt, "n_predict": 1, "temperature": 0.0, "cache_prompt": use_cache, "id_slot": 0}
        body |= {"n_probs": top_k if is_whole else WIDE_LIST, "logit_bias": [[token if is_whole else "a", FORCE]]}
        entries = (await self._post(body)).get("completion_probabilities")
        require(entries, "sent no logprobs")
        top, chosen = _position(entries[0])
        if not is_whole:
            return top, dict(top).get(token, list(top)[-1][1])
        require(entries[0]["id"] == token or chosen is None, "did not take the token that was forced")
        return top, chosen

    @cached_property
    def _texts(self) -> dict[int, str]:
        return {}

    async def _post(self, body: dict[str, Any]) -> Any:
        return await self.client.json("/completion", body | {"return_tokens": True, "response_fields": FIELDS})


def _position(entry: dict[str, Any]) -> Position:
    return [(other["id"], other["logprob"]) for other in entry["top_logprobs"]], entry["logprob"]


def _aligned(entries: list[dict[str, Any]], tokens: Tokens) -> dict[int, Position]:
    """Some tokens have no entry. An entry's place is sure if matching from the left and from the right agree."""
    forward, backward = iter(enumerate(tokens)), reversed(list(enumerate(tokens)))
    earliest = [next((i for i, token in forward if token == entry["id"]), None) for entry in entries]
    latest = [next((i for i, token in backward if token == entry["id"]), None) for entry in reversed(entries)]
    require(None not in earliest, "sent the logprobs of other tokens")
    places = zip(entries, earliest, reversed(latest), strict=True)
    return {first: _position(entry) for entry, first, last in places if first is not None and first == last}
