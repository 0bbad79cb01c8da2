"""Golden replies as they are stored, and how far two sets of them are apart.

Healthy runs diverge sooner or later, so texts are not compared. Logprobs are, up to and at the token where they do.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import PositiveInt

from moecheck.compare.divergence import distance, from_arrays, logprob_of
from moecheck.compare.gating import Gate
from moecheck.engines.protocol import Logprobs, Tokens
from moecheck.store.snapshot import Measurement
from moecheck.store.validation import Size, Stored, logprob_positions, require, require_each_once

TOP_K = 10
GATE = Gate(("mean_kl", "tie", "max_kl", "median_kl", "top_changed"), TOP_K, few_tokens=True)


class StoredExpectation(Stored):
    contains: str | None
    regex: str | None
    builtin: bool


class GoldenGate(Stored):
    expectations: dict[str, StoredExpectation]
    max_mean_kl: Size | None = None


class GoldenRecord(Stored):
    id: str
    batch_size: PositiveInt
    prompt: str
    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Reply:
    id: str
    batch_size: int
    prompt: str
    text: str
    tokens: Tokens
    decode: Logprobs
    prefill: Logprobs | None  # the same tokens, teacher-forced, where the engine can


Replies = dict[tuple[str, int], Reply]  # by prompt and batch size


def key(id: str, batch_size: int) -> str:
    return f"{id}@{batch_size}"


def has_prefill(measurement: Measurement) -> bool:
    return measurement.header.about.get("prefill", True)


def validate(measurement: Measurement) -> None:
    GoldenGate.model_validate(measurement.header.gate)
    protocol = measurement.header.protocol
    names = [key(reply.id, reply.batch_size) for reply in map(GoldenRecord.model_validate, measurement.records)]
    require_each_once(names, [key(id, size) for id in protocol.items for size in protocol.settings["batch_sizes"]])
    paths = ("decode", "prefill") if has_prefill(measurement) else ("decode",)
    for name in names:
        lengths = {logprob_positions(measurement, f"{name}/{path}") for path in paths}
        require(len(lengths) == 1, "a reply's two sets of logprobs differ in length")


def read_replies(measurement: Measurement) -> list[Reply]:
    def read(record: dict) -> Reply:
        name = key(record["id"], record["batch_size"])
        arrays = measurement.arrays
        paths = (
            from_arrays(f"{name}/decode", arrays),
            from_arrays(f"{name}/prefill", arrays) if has_prefill(measurement) else None,
        )
        return Reply(record["id"], record["batch_size"], record["prompt"], record["text"], record["tokens"], *paths)

    return [read(record) for record in measurement.records]


def by_place(measurement: Measurement | None) -> Replies:
    return {(reply.id, reply.batch_size): reply for reply in read_replies(measurement)} if measurement else {}


def diverges_at(first: Reply, second: Reply) -> int | None:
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
    position = diverges_at(baseline, candidate)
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
    return {name: found[name] for name in (*GATE.statistics, "chosen_shift")}
