"""Golden replies as they are stored, and how far two sets of them are apart.

Healthy runs diverge sooner or later, so texts need not be equal. Logprobs are compared, up to and at the token where
they diverge.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import NamedTuple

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
    filler_row: NonNegativeInt | None = None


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
    filler_row: int | None = None  # its place in the batch, if it repeats a prompt to fill that
    is_cut_off: bool = False  # by the token budget

    @property
    def place(self) -> tuple[str, int]:
        return self.id, self.batch_size

    @property
    def name(self) -> str:
        return key(self.id, self.batch_size, self.filler_row)

    @property
    def title(self) -> str:
        row = "" if self.filler_row is None else f", row {self.filler_row}"
        return f"{self.id}, batch size {self.batch_size}{row}"

    @property
    def is_opening(self) -> bool:
        return self.written is not None and self.written.is_opening


class Row(NamedTuple):
    """Of a batch."""

    id: str
    filler_row: int | None

    def fields(self, batch_size: int) -> dict[str, str | int]:
        """Those of a record that say which reply it is."""
        filler = {} if self.filler_row is None else {"filler_row": self.filler_row}
        return {"id": self.id, "batch_size": batch_size, **filler}


Replies = dict[tuple[str, int], Reply]  # by prompt and batch size


def key(id: str, batch_size: int, filler_row: int | None = None) -> str:
    return f"{id}@{batch_size}" if filler_row is None else f"{id}@{batch_size}#{filler_row}"


def batches(ids: list[str], size: int) -> Iterator[list[Row]]:
    """The last is filled with prompts again, so that it has exactly this size."""
    for start in range(0, len(ids), size):
        own = [Row(id, None) for id in ids[start : start + size]]
        yield own + [Row(ids[(start + row) % len(ids)], row) for row in range(len(own), size)]


def has_prefill(measurement: Measurement) -> bool:
    return measurement.header.about.get("prefill", True)


def came_as_text(measurement: Measurement) -> bool:
    return SENT_AS in measurement.header.protocol.settings


def validate(measurement: Measurement) -> None:
    GoldenGate.model_validate(measurement.header.gate)
    protocol = measurement.header.protocol
    records = [GoldenRecord.model_validate(record) for record in measurement.records]
    twins = [key(record.id, record.batch_size) for record in records if record.filler_row is None]
    require_each_once(twins, [key(id, size) for id in protocol.items for size in protocol.settings["batch_sizes"]])
    require({key(r.id, r.batch_size) for r in records} == set(twins), "a row that fills a batch has no twin")
    names = [key(record.id, record.batch_size, record.filler_row) for record in records]
    paths = ("decode", "prefill") if has_prefill(measurement) else ("decode",)
    for name in names:
        lengths = {logprob_positions(measurement, f"{name}/{path}") for path in paths}
        require(len(lengths) == 1, "a reply's two sets of logprobs differ in length")
    if came_as_text(measurement):
        TextNoise.model_validate(measurement.header.noise)
        replies = read_rows(measurement)
        require(all(len(r.tokens) == len(r.decode) for r in replies), "a reply's tokens and logprobs differ in number")
        require(not all(r.is_opening for r in replies), "it has no golden prompt")


def read_rows(measurement: Measurement) -> list[Reply]:
    """Every stored row, with those that fill a batch."""
    return [_read(record, measurement) for record in measurement.records]


def read_replies(measurement: Measurement) -> list[Reply]:
    """One for each prompt and batch size."""
    return [reply for reply in read_rows(measurement) if reply.filler_row is None]


def _read(record: dict, measurement: Measurement) -> Reply:
    id, size, row, tokens = record["id"], record["batch_size"], record.get("filler_row"), record["tokens"]
    decode = from_arrays(f"{key(id, size, row)}/decode", measurement.arrays)
    prefill = from_arrays(f"{key(id, size, row)}/prefill", measurement.arrays) if has_prefill(measurement) else None
    written = Written.model_validate(record["written"]) if came_as_text(measurement) else None
    if written:
        is_cut_off = written.token_count == written.max_tokens
    else:
        settings = measurement.header.protocol.settings
        is_cut_off = len(tokens) in (settings.get("max_tokens"), settings.get("repeat_tokens"))
    return Reply(id, size, record["prompt"], record["text"], tokens, decode, prefill, written, row, is_cut_off)


def by_place(measurement: Measurement | None) -> Replies:
    return {reply.place: reply for reply in read_replies(measurement)} if measurement else {}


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
