"""Any OpenAI-compatible server. It takes text, and proves nothing of what it runs."""

from collections.abc import Sequence

from moecheck.config.target import SERVED_MODEL, Target
from moecheck.engines.protocol import GenerateRequest, Generation, Tokenizer
from moecheck.engines.server.engine import ServerEngine
from moecheck.engines.server.openai_dialect import OpenAI
from moecheck.engines.server.openai_replies import TextCompletion
from moecheck.engines.server.openai_url import CHAT, COMPLETIONS, address_of
from moecheck.engines.server.replies import Completion
from moecheck.engines.traffic import TrafficFacts
from moecheck.errors import Unsupported, UsageError
from moecheck.store.ran import Ran

DEFAULT_CONCURRENCY = 32  # nothing is known of the server
PRESUMED_DTYPE = "bfloat16"


def open_engine(target: Target) -> "OpenAIServer":
    if not target.url:
        raise UsageError("--engine openai starts no server. Name a running one with --url.")
    address_of(target.url)
    if target.server.tokenizer or target.server.options:
        raise UsageError("--engine openai has no use for server.tokenizer or server.options. Remove the key.")
    if "concurrency" not in target.server.model_fields_set:
        server = target.server.model_copy(update={"concurrency": DEFAULT_CONCURRENCY})
        target = target.model_copy(update={"server": server})
    return OpenAIServer(target, OpenAI)


class OpenAIServer(ServerEngine):
    @property
    def tokenizer(self) -> Tokenizer:
        raise Unsupported("it needs token ids, and the OpenAI API takes text")

    def takes_raw_text(self) -> bool:
        return COMPLETIONS in self._api.endpoints

    def sent_as(self, is_chat: bool) -> str:
        if not is_chat:
            return f"text to {COMPLETIONS}" if self.takes_raw_text() else f"a user's message to {CHAT}"
        if CHAT not in self._api.endpoints:
            reason = self._api.refusals.get(CHAT, f"The URL names {COMPLETIONS} alone.")
            message = f"The recipe asks for chat, which the server does not take. {reason}\nSet 'chat: false'."
            raise UsageError(self._connection.redactor.portable(message))
        return f"messages to {CHAT}"

    def decode_batch(self, batch: Sequence[GenerateRequest], top_k: int) -> list[Generation]:
        api, self._widest_batch = self._api, max(self._widest_batch, len(batch))
        with self._connection.explaining():
            done = [c for part in self._parts(batch) for c in api.client.run(api.complete, part, top_k)]
        return [self._generation(*pair) for pair in zip(done, batch, strict=True)]

    def traffic_facts(self) -> TrafficFacts:
        refusal = None if CHAT in self._api.endpoints else self._api.refusals.get(CHAT, f"The URL names {COMPLETIONS}.")
        return TrafficFacts(can_rescore=False, chat_refusal=refusal and self._connection.redactor.portable(refusal))

    def ran(self) -> Ran:
        """The flags state what is expected, and none of it can be seen."""
        ran, api, target = super().ran(), self._api, self._target
        doubts = {
            "model": target.model != SERVED_MODEL and not api.is_listed,
            "dtype": True,
            "backend": True,
            "quantization": True,
            "batch sizes": self._widest_batch > 1,
            "logprobs": not any(endpoint.top_k for endpoint in api.endpoints.values()),
        }
        unverified = [name for name, is_in_doubt in doubts.items() if is_in_doubt]
        notes = list(ran.notes)
        if not target.dtype:
            notes.append(f"The dtype is presumed to be {PRESUMED_DTYPE}. State another with `moecheck run --dtype`.")
        if not self.takes_raw_text():
            notes.append("The server is used by chat alone, so each raw prompt is sent as a user's message.")
        stated = {
            "endpoints": list(api.endpoints),
            "dtype": target.dtype or PRESUMED_DTYPE,
            "unverified": list(dict.fromkeys([*unverified, *ran.unverified])),
            "notes": notes,
        }
        return ran.model_copy(update=stated)

    @property
    def _api(self) -> OpenAI:
        assert isinstance(self._dialect, OpenAI)
        return self._dialect

    def _generation(self, completion: Completion, request: GenerateRequest) -> Generation:
        assert isinstance(completion, TextCompletion)
        return completion.as_generation()
