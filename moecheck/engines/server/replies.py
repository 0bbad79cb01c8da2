"""From what a server sent to Logprobs and Generations. Anything short of what was asked for is no evidence."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from moecheck.engines.protocol import NO_TOKEN, Finish, GenerateRequest, Generation, Logprobs, Tokenizer, Tokens
from moecheck.errors import NoVerdict

CLAMP = -9999.0  # what servers send for -inf, and some for NaN

Entry = tuple[int, float | None]  # a token and its logprob; JSON has null for NaN
Position = tuple[Iterable[Entry], float | None]  # the likeliest tokens, and the logprob of the one that came


@dataclass(frozen=True)
class Completion:
    tokens: Tokens
    finish: Finish
    logprobs: Logprobs | None = None


class NoLogprobs(NoVerdict):
    """As behind a gateway that strips them."""


def require(condition: object, lack: str, error: type[NoVerdict] = NoVerdict) -> None:
    if not condition:
        raise error(f"The server answered, but {lack}. That is no evidence.")


def finish_of(reason: str | None) -> Finish:
    require(reason in ("stop", "length"), f"gave up on the request ({reason})")
    return "stop" if reason == "stop" else "length"


def as_logprobs(positions: Sequence[Position], top_k: int, count: int, may_be_short: bool = False) -> Logprobs:
    require(len(positions) == count, f"sent logprobs for {len(positions)} of {count} tokens")
    ids, top = np.full((count, top_k), NO_TOKEN, np.int32), np.full((count, top_k), -np.inf, np.float32)
    for row, (entries, _) in enumerate(positions):
        ranked = sorted(((token, _number(value)) for token, value in entries), key=lambda entry: -entry[1])[:top_k]
        require(len(ranked) == top_k or (may_be_short and ranked), f"sent {len(ranked)} of the top {top_k} logprobs")
        ids[row, : len(ranked)], top[row, : len(ranked)] = zip(*ranked, strict=True)
    top[top[:, 0] <= CLAMP] = np.nan
    return Logprobs(ids, top, np.array([_number(chosen) for _, chosen in positions], np.float32))


def as_generation(
    completion: Completion, request: GenerateRequest, tokenizer: Tokenizer, end_tokens: Collection[int]
) -> Generation:
    """Cut where the transformers engine would have stopped: a server may have been told to write on, or be late."""
    tokens, finish = completion.tokens, completion.finish
    require(finish == "stop" or len(tokens) == request.max_tokens, f"sent {len(tokens)} of {request.max_tokens} tokens")
    end = next((index for index, token in enumerate(tokens) if token in end_tokens), None)
    if end is not None:
        tokens, finish = tokens[: end + 1], "stop"
    text = tokenizer.decode(tokens[:end])
    if has_stop(text, request):
        last = bisect_left(range(len(tokens)), True, key=lambda i: has_stop(tokenizer.decode(tokens[: i + 1]), request))
        tokens, finish = tokens[: last + 1], "stop"
        text = tokenizer.decode(tokens[:end])
    logprobs = completion.logprobs[: len(tokens)] if completion.logprobs else None
    return Generation(tokens, text, finish, logprobs is None or not np.isnan(logprobs.top).any(), logprobs)


def has_stop(text: str, request: GenerateRequest) -> bool:
    answer = text.partition(request.stop_after)[2] if request.stop_after else text
    return any(stop in answer for stop in request.stop)


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)
