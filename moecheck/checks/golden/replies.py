"""Golden replies as they are stored, and how far two sets of them are apart.

Healthy runs part ways sooner or later, so texts are not compared. Logprobs are, up to and at the token where they part.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moecheck.compare.divergence import from_arrays, kl_by_token, kl_statistics, shortfall
from moecheck.engines.protocol import Logprobs, Tokens
from moecheck.store.snapshot import Measurement

GATED = ("median_kl", "mean_kl", "max_kl", "tie")


@dataclass(frozen=True)
class Reply:
    id: str
    batch_size: int
    prompt: str
    text: str
    tokens: Tokens
    decode: Logprobs
    prefill: Logprobs | None  # the same tokens, teacher-forced, where the engine can


def key(id: str, batch_size: int) -> str:
    return f"{id}@{batch_size}"


def has_prefill(measurement: Measurement) -> bool:
    return measurement.header.about.get("prefill", True)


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


def parting(first: Reply, second: Reply) -> int | None:
    return next((i for i, (a, b) in enumerate(zip(first.tokens, second.tokens, strict=False)) if a != b), None)


def between(pairs: Iterable[tuple[Reply, Reply]]) -> dict[str, float]:
    def comparable(reference: Reply, candidate: Reply) -> tuple[Logprobs, Logprobs]:
        parted = parting(reference, candidate)
        length = min(len(reference.tokens), len(candidate.tokens)) if parted is None else parted + 1
        return reference.decode[:length], candidate.decode[:length]

    return _distance([comparable(*pair) for pair in pairs])


def decode_against_prefill(replies: Iterable[Reply]) -> dict[str, float]:
    return _distance([(reply.prefill, reply.decode) for reply in replies if reply.prefill is not None])


def _distance(pairs: Sequence[tuple[Logprobs, Logprobs]]) -> dict[str, float]:
    """`tie` is the widest margin by which one side's top token lost on the other side."""
    reference, candidate = (Logprobs.join(side) for side in zip(*pairs, strict=True))
    tops = enumerate(zip(reference.top_ids[:, 0], candidate.top_ids[:, 0], strict=True))
    margins = [max(shortfall(reference, i, ours), shortfall(candidate, i, theirs)) for i, (theirs, ours) in tops]
    statistics = kl_statistics(kl_by_token(reference, candidate)) | {"tie": max(margins)}
    return {name: statistics[name] for name in GATED}
