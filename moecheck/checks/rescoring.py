"""Judging replies by their likelihood: scoring them again, what is stored of that, and the finding."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from moecheck.causes import Cause
from moecheck.compare import draws
from moecheck.compare.draws import Draw
from moecheck.compare.likelihood import Allowance, Excess, Written, excess
from moecheck.compare.verdict import CheckResult, Finding, Table
from moecheck.engines.protocol import Logprobs, ScoreRequest, Tokenizer, Tokens
from moecheck.engines.traffic import TakesTraffic
from moecheck.progress import Advance, unreported
from moecheck.store.validation import Size, Stored

KEPT_MARGIN = 0.25  # under every limit
MAX_REPLIES, MAX_TOKENS = 8, 2048  # that are scored in one request
FARTHEST_KEPT, WORST_SHOWN, CONTEXT_TOKENS = 2, 4, 8
NO_LONGER_SCORED = (
    "the baseline's replies were scored again, and this server does not give what that takes. "
    "Let it send prompt logprobs and token ids, or record a baseline without them."
)

Record = dict[str, Any]


class StoredLikelihood(Stored):
    tokens: NonNegativeInt
    finite: bool
    places: list[NonNegativeInt]  # in the reply
    margins: list[Size]
    temperature_score: float
    temperature_variance: Size


class StoredToken(Stored):
    place: NonNegativeInt
    margin: Size
    after: str
    token: str
    likeliest: str


@dataclass(frozen=True)
class Writing:
    prompt: Tokens
    reply: Tokens
    draw: Draw
    prompt_tail: int = 0  # so many of the prompt's last tokens are scored too

    @property
    def request(self) -> ScoreRequest:
        return ScoreRequest(self.prompt + self.reply, len(self.prompt) - self.prompt_tail)


@dataclass(frozen=True)
class Rescored:
    logprobs: Logprobs  # of the reply
    margins: np.ndarray
    prompt_tail: np.ndarray  # the logprobs of its tokens


@dataclass(frozen=True)
class Rescorer:
    engine: TakesTraffic
    tie: float

    def __call__(self, writings: Sequence[Writing], advance: Advance = unreported) -> list[Rescored]:
        """A few short ones share a request. One that has an unlikely token there is scored once more, alone."""
        found: dict[int, Rescored] = {}
        for batch in _batches(writings):
            for index, rescored in zip(batch, self._score([writings[index] for index in batch]), strict=True):
                found[index] = rescored
                if len(batch) > 1 and not rescored.margins.max() <= self.tie:
                    (found[index],) = self._score([writings[index]])
            advance(len(batch))
        return [found[index] for index in range(len(writings))]

    def _score(self, batch: list[Writing]) -> Iterator[Rescored]:
        scored = self.engine.rescore([writing.request for writing in batch], batch[0].draw.list_length)
        for writing, logprobs in zip(batch, scored, strict=True):
            of_reply = logprobs[writing.prompt_tail :]
            margins = draws.margins(of_reply, writing.draw, self.engine.vocabulary_size(), writing.reply)
            yield Rescored(of_reply, margins, logprobs.chosen[: writing.prompt_tail])


def _batches(writings: Sequence[Writing]) -> Iterator[list[int]]:
    by_list_length = defaultdict(list)
    for index, writing in enumerate(writings):
        by_list_length[writing.draw.list_length].append(index)
    for indices in by_list_length.values():
        batch: list[int] = []
        tokens = 0
        for index in indices:
            length = len(writings[index].prompt) + len(writings[index].reply)
            if batch and (len(batch) == MAX_REPLIES or tokens + length > MAX_TOKENS):
                yield batch
                batch, tokens = [], 0
            batch.append(index)
            tokens += length
        yield batch


def as_record(logprobs: Logprobs, margins: np.ndarray, draw: Draw) -> Record:
    """It holds no text."""
    is_finite = not np.isnan(margins).any()
    places = np.flatnonzero(margins > KEPT_MARGIN)
    score, variance = draws.temperature_score(logprobs, draw) if is_finite else (0.0, 0.0)
    return {
        "tokens": len(margins),
        "finite": is_finite,
        "places": places.tolist(),
        "margins": margins[places].round(2).tolist(),
        "temperature_score": round(score, 3),
        "temperature_variance": round(variance, 3),
    }


def worst_tokens(writing: Writing, rescored: Rescored, tie: float, tokenizer: Tokenizer) -> list[Record]:
    whole, start = writing.prompt + writing.reply, len(writing.prompt)
    return [
        {
            "place": place,
            "margin": round(float(rescored.margins[place]), 2),
            "after": tokenizer.decode(whole[: start + place][-CONTEXT_TOKENS:]),
            "token": tokenizer.decode([writing.reply[place]]),
            "likeliest": tokenizer.decode([int(rescored.logprobs.top_ids[place, 0])]),
        }
        for place in worst_places(rescored.margins, tie)
    ]


def worst_places(margins: np.ndarray, tie: float) -> list[int]:
    """The first, since later ones may only follow from it, and the farthest."""
    places = np.flatnonzero(margins > tie)
    farthest = places[np.argsort(-margins[places], kind="stable")]
    return sorted({*places[:1].tolist(), *farthest[:FARTHEST_KEPT].tolist()})


def written(likelihood: Record) -> Written:
    return Written(likelihood["tokens"], likelihood["margins"])


def wrong_replies(likelihoods: Mapping[str, Record], found: Excess) -> list[str]:
    """Their names, from the worst on."""
    counts = {name: written(each).beyond(found.step.margin) for name, each in likelihoods.items()}
    if found.reply is not None:
        return [list(counts)[found.reply]]
    return sorted((name for name, count in counts.items() if count), key=lambda name: -counts[name])


def judge_tokens(
    result: CheckResult,
    likelihoods: Mapping[str, Record],
    worst: Mapping[str, list[Record]],
    allowance: Allowance,
    alpha: float,
) -> list[str]:
    """Both mappings are by the replies' names. Returns those of the wrong ones, from the worst on."""
    if broken := [name for name, each in likelihoods.items() if not each["finite"]]:
        message = f"The logprobs of {len(broken)} of {len(likelihoods)} replies are NaN, first those of {broken[0]}."
        result.findings.append(Finding(message, Cause.NON_FINITE))
    found = excess([written(each) for each in likelihoods.values()], allowance, alpha)
    if found is None:
        return []
    wrong = wrong_replies(likelihoods, found)
    where = wrong[0] if len(wrong) == 1 else f"{len(wrong)} of {len(likelihoods)} replies"
    message = (
        f"The model would not have written {found.count:,} of {found.tokens:,} tokens, in {where}. Each is over "
        f"{found.step.margin:g} nats less likely than any that its request's settings allow."
    )
    result.findings.append(Finding(message, Cause.UNLIKELY_TOKENS))
    result.tables += token_table("Tokens that the model would not write", {name: worst.get(name, []) for name in wrong})
    return wrong


def token_table(title: str, worst: Mapping[str, list[Record]]) -> list[Table]:
    """None, if no text was kept."""
    rows = [
        [
            name,
            str(each["place"]),
            *(repr(each[key]) for key in ("after", "token", "likeliest")),
            f"{each['margin']:.1f}",
        ]
        for name, tokens in list(worst.items())[:WORST_SHOWN]
        for each in tokens
    ]
    return [Table(title, ["reply", "token", "after", "written", "likeliest", "nats short"], rows)] if rows else []
