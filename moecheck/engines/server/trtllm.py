"""TensorRT-LLM. It gives logprobs only for tokens that it writes, and keys them by text."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import yaml

from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server import trtllm_log
from moecheck.engines.server.dialect import (
    NO_PENALTIES,
    OPTIONS_FILE,
    Dialect,
    flags,
    in_order,
    sampling,
    several,
    stops,
)
from moecheck.engines.server.engine import ServerEngine
from moecheck.engines.server.facts import Facts
from moecheck.engines.server.replies import Completion, Entry, as_logprobs, finish_of, require
from moecheck.errors import NoVerdict, UsageError

REFUSES_LOGPROBS = "not supported with speculative decoding"


def open_engine(target: Target) -> ServerEngine:
    return ServerEngine(target, Trtllm)


class Trtllm(Dialect):
    program = ("trtllm-serve",)
    api_key_env = "TRTLLM_API_KEY"
    checked_version = None
    log_start, log_keywords = trtllm_log.FIRST_LINE, trtllm_log.KEYWORDS
    scoring_unsupported_reason = "TensorRT-LLM's server gives no prompt logprobs; golden carries the comparison"
    # A top_k of -1 is refused.
    neutral = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0} | NO_PENALTIES
    # It takes the quantization from the checkpoint, so --quant only states what is expected.
    takes = frozenset({"revision", "backend", "quant", "dtype", "tp", "ep", "trust_remote_code"})

    @staticmethod
    def arguments(target: Target) -> list[str]:
        if any(word.partition("=")[0] in ("--config", "--extra_llm_api_options") for word in target.server.args):
            raise UsageError("moecheck writes trtllm-serve's --config file. Put its content under server.options.")
        _refuse_overrides(target)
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

    @staticmethod
    def default_env(target: Target) -> dict[str, str]:
        if "--telemetry" in target.server.args:
            return {}
        return {"TRTLLM_NO_USAGE_STATS": "1"}  # older releases would refuse --no-telemetry

    async def describe(self) -> Facts:
        name = (await self.client.json("/v1/models"))["data"][0]["id"]
        version = (await self.client.json("/version"))["version"]
        drafter = self._setting("speculative_config.decoding_type")
        kv_cache = self._setting("kv_cache_config.dtype")
        return Facts(model=name, name=name, version=version, speculative=drafter, kv_cache=kv_cache)

    def _setting(self, path: str) -> Any:
        server = self.target.server
        in_options = _look_up(server.options, path.split("."))
        if self.target.url:  # that server never got the recipe's arguments
            return in_options
        return _after_overrides(path, in_options, server.args)

    def read_log(self, log: str, facts: Facts) -> None:
        trtllm_log.read(log, facts, self.config.get("num_hidden_layers"))

    async def complete(self, batch: Sequence[GenerateRequest], top_k: int = 0) -> list[Completion]:
        try:
            choices = await self._choices(batch, top_k)
        except NoVerdict as error:
            if REFUSES_LOGPROBS not in str(error):
                raise
            way_out = "Leave golden out, or run it on a server without the drafter."
            raise NoVerdict(f"TensorRT-LLM gives no logprobs while it drafts. {way_out}") from error
        return [self._completion(choice, top_k) for choice in choices]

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
            **self.neutral,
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
            ids = self.model.tokenizer.ids_by_text.get(text, [])
            if chosen[0] in ids and chosen[1] == value:
                entries.append(chosen)
            elif len(ids) == 1:
                entries.append((ids[0], value))
            else:
                break
        return entries or [chosen]


def _refuse_overrides(target: Target) -> None:
    """--set beats the --config file and every flag, so the run would not test what it names."""
    asked_for = [
        ("--backend", "moe_config.backend", target.backend),
        ("--dtype", "dtype", target.dtype),
        ("--tp", "tensor_parallel_size", several(target.tp)),
        ("--ep", "moe_expert_parallel_size", several(target.ep)),
        ("--revision", "revision", target.revision),
    ]
    for flag, path, asked in asked_for:
        final = _after_overrides(path, asked, target.server.args)
        if asked and str(final).lower() != str(asked).lower():
            raise UsageError(
                f"A --set under server.args replaces {path}, and so would undo {flag} {asked}. "
                "Remove one of the two, or move the setting to server.options."
            )


def _after_overrides(path: str, value: Any, args: Sequence[str]) -> Any:
    """Return the setting at a dotted path once every --set is applied. One that names a parent replaces all of it."""
    keys = path.split(".")
    for assignment in _assignments(args):
        set_path, _, text = assignment.partition("=")
        set_keys = set_path.split(".")
        if keys[: len(set_keys)] != set_keys:
            continue
        try:
            value = _look_up(yaml.safe_load(text), keys[len(set_keys) :])
        except (yaml.YAMLError, ValueError) as error:
            raise UsageError(f"The value of --set {set_path} under server.args is not valid YAML.") from error
    return value


def _assignments(args: Sequence[str]) -> list[str]:
    """Return each PATH=VALUE, whether it follows `--set` or `--set=`."""
    assignments = []
    for previous, word in pairwise(["", *args]):
        if previous == "--set":
            assignments.append(word)
        elif word.startswith("--set="):
            assignments.append(word.removeprefix("--set="))
    return assignments


def _look_up(value: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value
