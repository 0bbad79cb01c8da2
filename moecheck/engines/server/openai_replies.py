"""From an OpenAI-compatible server's reply to a Generation. Its tokens are known only by their text."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from moecheck.engines.protocol import Finish, GenerateRequest, Generation
from moecheck.engines.server.replies import CLAMP, Completion, Position, as_logprobs, has_stop, require
from moecheck.errors import NonFiniteReply

FINISHES: dict[str | None, Finish] = {
    **dict.fromkeys((None, "stop", "eos", "eos_token", "stop_sequence", "tool_calls"), "stop"),
    **dict.fromkeys(("length", "max_tokens"), "length"),
}
CHARACTERS_A_TOKEN = 4  # for a server that does not count

Entry = tuple[str, float | None]  # a token's text and its logprob
Step = tuple[Entry, list[Entry]]  # the token that was written, and the likeliest ones


@dataclass(frozen=True)
class TextCompletion(Completion):
    text: str = ""
    token_count: int = 0

    def as_generation(self) -> Generation:
        return Generation(self.tokens, self.text, self.finish, True, self.logprobs, self.token_count)


def read_completion(reply: dict[str, Any], request: GenerateRequest, top_k: int) -> TextCompletion:
    choice = reply["choices"][0]
    reason, text = choice.get("finish_reason"), _text(choice, request)
    require(reason in FINISHES, f"gave up on the request ({reason})")
    finish = "stop" if has_stop(text, request) else FINISHES[reason]  # it may have written past a stop string
    guess = request.max_tokens if FINISHES[reason] == "length" else -(-len(text) // CHARACTERS_A_TOKEN)
    count = min(int((reply.get("usage") or {}).get("completion_tokens") or guess), request.max_tokens)
    known = list(_known_steps(steps(choice), text)) if top_k else []
    logprobs = as_logprobs([position for _, position in known], max(top_k, 1), len(known), may_be_short=True)
    return TextCompletion([token for token, _ in known], finish, logprobs, text, max(count, 0))


def steps(choice: dict[str, Any]) -> list[Step]:
    """The chat form, which llama.cpp sends for completions too, or the completions form."""
    logprobs = choice.get("logprobs") or {}
    if content := logprobs.get("content"):
        return [(_entry(step), [_entry(other) for other in step.get("top_logprobs") or []]) for step in content]
    columns = (logprobs.get(name) or [] for name in ("tokens", "token_logprobs", "top_logprobs"))
    return [((token, value), list((top or {}).items())) for token, value, top in zip(*columns, strict=False)]


def has_alternatives(step: Step) -> bool:
    """Logprobs from after greedy sampling give one token everything, and say nothing."""
    values = [value for _, value in step[1] if value is not None and value > CLAMP]
    return len(set(values)) > 1


def _text(choice: dict[str, Any], request: GenerateRequest) -> str:
    """Reasoning that the server has set apart goes back in front of the answer, as the model wrote it."""
    if "message" not in choice:
        return "" + choice["text"]
    message = choice["message"]
    reasoning, answer = message.get("reasoning_content") or message.get("reasoning") or "", message.get("content") or ""
    return reasoning + ((request.stop_after or "\n") if reasoning and answer else "") + answer


def _entry(stated: dict[str, Any]) -> Entry:
    text = bytes(stated["bytes"]).decode(errors="replace") if stated.get("bytes") else stated["token"]
    return text, stated["logprob"]


def _known_steps(found: list[Step], text: str) -> Iterator[tuple[int, Position]]:
    """For as long as the tokens spell the text. So another server would give them the same names."""
    if any(value is None or math.isnan(value) for (_, value), _ in found):
        raise NonFiniteReply("The server's logprobs were NaN.")
    spelled = ""
    for (token, value), alternatives in found:
        spelled += token
        top = list(_named_ones(alternatives))
        if not (top and _is_a_name(token) and text.lstrip().startswith(spelled.lstrip())):
            return
        yield _id(token), (top, value)


def _named_ones(alternatives: list[Entry]) -> Iterator[tuple[int, float]]:
    """Down to the first that cannot be told from another token. With a gap, the last would not bound the rest."""
    texts = [text for text, _ in alternatives]
    ranked = sorted(((value, text) for text, value in alternatives if value is not None), reverse=True)
    for value, text in ranked:
        if not _is_a_name(text) or texts.count(text) > 1:
            return
        yield _id(text), value


def _is_a_name(text: str) -> bool:
    """Servers each have their own way to write part of a character, and a special token."""
    is_special = text.startswith("<") and text.endswith(">")
    return bool(text) and not (is_special or "\ufffd" in text or text.startswith("bytes:"))


def _id(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) >> 2
