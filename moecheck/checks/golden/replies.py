"""Golden replies as they are stored, and how far two sets of them are apart.

Healthy runs diverge sooner or later, so texts need not be equal. Logprobs are compared, up to and at the token where
they diverge.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from moecheck.checks.protocol import SENT_AS
from moecheck.compare.divergence import distance, from_arrays, logprob_of
from moecheck.compare.gating import Gate
from moecheck.engines.protocol import Logprobs, Tokens
from moecheck.store.snapshot import Measurement
from moecheck.store.validation import Size, Stored, logprob_positions, require, require_each_once

TOP_K = 10
# `tie` is of one token, which is all that is compared of a reply that diverges at once.
GATE = Gate(("trimmed_kl", "tail_kl", "median_kl", "tie", "top_changed"), TOP_K, few_tokens=True)


class StoredExpectation(Stored):
    contains: str | None
    regex: str | None
    builtin: bool


class GoldenGate(Stored):
    expectations: dict[str, StoredExpectation]
    max_mean_kl: Size | None = None


class TextNoise(Stored):
    divergence_rate: Size = 0


class GoldenRecord(Stored):
    id: str
    batch_size: PositiveInt
    prompt: str
    text: str
    tokens: list[int]


class Written(Stored):
    """Of a reply that came as text."""

    token_count: NonNegativeInt
    max_tokens: PositiveInt
    is_opening: bool  # its prompt is there only to count divergences


@dataclass(frozen=True)
class Reply:
    id: str
    batch_size: int
    prompt: str
    text: str
    tokens: Tokens
    decode: Logprobs
    prefill: Logprobs | None  # the same tokens, teacher-forced, where the engine can
    written: Written | None = None  # with it, `tokens` are only those that came with logprobs


Replies = dict[tuple[str, int], Reply]  # by prompt and batch size


def key(id: str, batch_size: int) -> str:
    return f"{id}@{batch_size}"


def has_prefill(measurement: Measurement) -> bool:
    return measurement.header.about.get("prefill", True)


def came_as_text(measurement: Measurement) -> bool:
    return SENT_AS in measurement.header.protocol.settings


def validate(measurement: Measurement) -> None:
    GoldenGate.model_validate(measurement.header.gate)
    protocol = measurement.header.protocol
    names = [key(reply.id, reply.batch_size) for reply in map(GoldenRecord.model_validate, measurement.records)]
    require_each_once(names, [key(id, size) for id in protocol.items for size in protocol.settings["batch_sizes"]])
    paths = ("decode", "prefill") if has_prefill(measurement) else ("decode",)
    for name in names:
        lengths = {logprob_positions(measurement, f"{name}/{path}") for path in paths}
        require(len(lengths) == 1, "a reply's two sets of logprobs differ in length")
    if came_as_text(measurement):
        TextNoise.model_validate(measurement.header.noise)
        replies = read_replies(measurement)
        require(all(len(r.tokens) == len(r.decode) for r in replies), "a reply's tokens and logprobs differ in number")
        require(not all(r.written and r.written.is_opening for r in replies), "it has no golden prompt")


def read_replies(measurement: Measurement) -> list[Reply]:
    def read(record: dict) -> Reply:
        name = key(record["id"], record["batch_size"])
        arrays = measurement.arrays
        paths = (
            from_arrays(f"{name}/decode", arrays),
            from_arrays(f"{name}/prefill", arrays) if has_prefill(measurement) else None,
        )
        written = Written.model_validate(record["written"]) if came_as_text(measurement) else None
        texts = record["prompt"], record["text"]
        return Reply(record["id"], record["batch_size"], *texts, record["tokens"], *paths, written)

    return [read(record) for record in measurement.records]


def by_place(measurement: Measurement | None) -> Replies:
    return {(reply.id, reply.batch_size): reply for reply in read_replies(measurement)} if measurement else {}


def diverges_at(first: Reply, second: Reply) -> int | None:
    """In tokens. Of replies that came as text, it is an estimate from the characters that they share."""
    if not (first.written and second.written):
        return _tokens_diverge_at(first, second)
    texts = comparable_text(first), comparable_text(second)
    shared = commonprefix(texts)
    is_only_shorter = (first.written.max_tokens < second.written.max_tokens and shared == texts[0]) or (
        second.written.max_tokens < first.written.max_tokens and shared == texts[1]
    )
    if texts[0] == texts[1] or (shared and is_only_shorter):
        return None
    sides = zip(texts, (first.written, second.written), strict=True)
    return round(min(written.token_count * len(shared) / max(len(text), 1) for text, written in sides))


def comparable_text(reply: Reply) -> str:
    """Servers differ in whether they trim a reply, and in what they make of part of a character."""
    return reply.text.replace("\ufffd", "").strip()


def _tokens_diverge_at(first: Reply, second: Reply) -> int | None:
    return next((i for i, (a, b) in enumerate(zip(first.tokens, second.tokens, strict=False)) if a != b), None)


def between(pairs: Iterable[tuple[Reply, Reply]]) -> dict[str, float]:
    return _distance([_comparable_part(*pair) for pair in pairs])


def decode_against_prefill(replies: Iterable[Reply]) -> dict[str, float]:
    return _distance([(reply.prefill, reply.decode) for reply in replies if reply.prefill is not None])


def unrelated_to(reply: Reply) -> Reply:
    """As a model would decode that is as sure of itself, and shares no token with this one."""
    decode = replace(reply.decode, top_ids=-2 - reply.decode.top_ids.astype(np.int64))  # NO_TOKEN stays itself
    return replace(reply, tokens=[-2 - token for token in reply.tokens], decode=decode)


def _comparable_part(baseline: Reply, candidate: Reply) -> tuple[Logprobs, Logprobs]:
    position = _tokens_diverge_at(baseline, candidate)
    if position is None:
        length = min(len(baseline.tokens), len(candidate.tokens))
        return baseline.decode[:length], candidate.decode[:length]
    # There the two chose different tokens, so the candidate is asked about the baseline's.
    shared, last = candidate.decode[:position], candidate.decode[position : position + 1]
    last = replace(last, chosen=logprob_of(last, np.array([baseline.tokens[position]])))
    return baseline.decode[: position + 1], Logprobs.join([shared, last])


def _distance(pairs: Sequence[tuple[Logprobs, Logprobs]]) -> dict[str, float]:
    baseline, candidate = (Logprobs.join(side) for side in zip(*pairs, strict=True))
    found = distance(baseline, candidate)
    # A comparison ends where replies diverge, so one changed top token may be a large share by chance.
    found["top_changed"] = max(found["top_changed"] - 1 / len(baseline), 0.0)
    return {name: found[name] for name in (*GATE.statistics, "mean_kl", "max_kl", "chosen_shift")}
