"""Could a sampler with these settings have drawn these tokens from these distributions?"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp, softmax

from moecheck.engines.protocol import Logprobs

# Of V tokens, those with a probability under RARE / V are drawn less than once in 1 / RARE times, all together.
RARE = 1e-3
LARGEST_VOCABULARY = 2**18
MAX_MARGIN = 99.0
LARGEST_LOGIT = 40  # a repetition penalty divides logits, and logprobs do not tell their size
GREEDY_TEMPERATURE = 1e-5  # under this, vLLM takes the top token
SHORTEST_LIST, LONGEST_LIST = 10, 20  # vLLM gives no more
# The temperature is estimated among tokens that rounding cannot have moved out of the sampler's reach.
SAFE_NATS, SAFE_MASS = 1.0, 0.15


@dataclass(frozen=True)
class Draw:
    """The settings of a sampler."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        """Of an OpenAI-style request."""
        stated = {name: body[name] for name in cls.__dataclass_fields__ if body.get(name) is not None}
        if stated.get("top_k", 0) <= 0:
            stated.pop("top_k", None)
        return cls(**{"temperature": 1.0, **stated})

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_TEMPERATURE or self.top_k == 1

    @property
    def is_penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def list_length(self) -> int:
        """Of the likeliest tokens that it takes to judge a draw."""
        if self.is_greedy:
            return 1
        return self.top_k if self.top_k and SHORTEST_LIST < self.top_k <= LONGEST_LIST else SHORTEST_LIST

    def __str__(self) -> str:
        if self.is_greedy:
            return "greedy"
        plain = Draw(temperature=0.0)
        return ", ".join(f"{name} {value:g}" for name, value in vars(self).items() if value != getattr(plain, name))


def margins(logprobs: Logprobs, draw: Draw, vocabulary_size: int | None, tokens: list[int]) -> np.ndarray:
    """For each token, the nats by which its logprob falls short of what the sampler can draw. Zero if it does not."""
    top, chosen = logprobs.top.astype(np.float64), np.maximum(logprobs.chosen, -10 * MAX_MARGIN).astype(np.float64)
    if draw.is_greedy:
        shortfall = top[:, 0] - chosen
    else:
        shortfall = _lowest_drawn(top, draw, vocabulary_size or LARGEST_VOCABULARY) - chosen
        if draw.top_p < 1:
            shortfall = np.maximum(shortfall, _beyond_top_p(top, chosen, draw))
    return np.clip(shortfall - _penalties(draw, tokens), 0, MAX_MARGIN)


def temperature_score(logprobs: Logprobs, draw: Draw) -> tuple[float, float]:
    """The log-likelihood's slope in a factor on the logits, at 1, and its variance. Over many tokens, both add up.

    Their ratio estimates the factor less 1. Only the choice among the listed tokens counts, so the rest may be unknown.
    """
    if draw.is_greedy or draw.is_penalized:
        return 0.0, 0.0
    top, chosen = logprobs.top.astype(np.float64), logprobs.chosen
    is_candidate = _surely_in_reach(top, draw)
    lowest = np.where(is_candidate, top, np.inf).min(axis=1)
    counted = chosen >= lowest
    scaled = np.where(is_candidate, top / draw.temperature, -np.inf)[counted]
    chances = softmax(scaled, axis=1)
    scaled = np.where(chances > 0, scaled, 0.0)
    mean = (chances * scaled).sum(axis=1)
    variance = (chances * (scaled - mean[:, None]) ** 2).sum(axis=1)
    return float((chosen[counted] / draw.temperature - mean).sum()), float(variance.sum())


def _lowest_drawn(top: np.ndarray, draw: Draw, vocabulary_size: int) -> np.ndarray:
    """What top_p leaves out has a mass of 1 - top_p, and no token of it is likelier than one that is kept."""
    least_chance = max(RARE, 1 - draw.top_p) / vocabulary_size
    lowest = draw.temperature * (math.log(least_chance) + logsumexp(top / draw.temperature, axis=1))
    if draw.top_k and draw.top_k <= top.shape[1]:
        lowest = np.maximum(lowest, top[:, draw.top_k - 1])
    if draw.min_p:
        lowest = np.maximum(lowest, top[:, 0] + draw.temperature * math.log(draw.min_p))
    return lowest


def _beyond_top_p(top: np.ndarray, chosen: np.ndarray, draw: Draw) -> np.ndarray:
    """A token is kept while the likelier ones have less than top_p. These are the nats that they would have to lose."""
    if draw.temperature > 1:  # the unlisted tokens' mass has no bound that is of use
        return np.zeros(len(top))
    scaled, is_likelier = top / draw.temperature, top > chosen[:, None]
    # Rounding may have given the list all the mass, or more.
    unlisted = np.maximum(1 - np.exp(top).sum(axis=1), 1e-6)
    most_of_unlisted = np.log(unlisted) + top[:, -1] * (1 / draw.temperature - 1)
    likelier = np.logaddexp.reduce(np.where(is_likelier, scaled, -np.inf), axis=1)
    others = np.logaddexp(np.logaddexp.reduce(np.where(is_likelier, -np.inf, scaled), axis=1), most_of_unlisted)
    return draw.temperature * (likelier - others - math.log(draw.top_p / (1 - draw.top_p)))


def _surely_in_reach(top: np.ndarray, draw: Draw) -> np.ndarray:
    """[N, K]. The top token always is."""
    in_reach = np.isfinite(top)
    if draw.top_k:
        in_reach &= top >= top[:, [min(draw.top_k, top.shape[1]) - 1]] + SAFE_NATS
    if draw.min_p:
        in_reach &= top >= top[:, :1] + draw.temperature * math.log(draw.min_p) + SAFE_NATS
    if draw.top_p < 1:
        chances = softmax(top / draw.temperature, axis=1)
        in_reach &= chances.cumsum(axis=1) - chances < draw.top_p - SAFE_MASS
    in_reach[:, 0] = True
    return in_reach


def _penalties(draw: Draw, tokens: list[int]) -> np.ndarray | float:
    """The most that they can have moved one token against another."""
    if not draw.is_penalized:
        return 0.0
    counts: dict[int, int] = {}
    highest_counts, highest = [], 0
    for token in tokens:
        highest_counts.append(highest)
        counts[token] = counts.get(token, 0) + 1
        highest = max(highest, counts[token])
    fixed = abs(draw.presence_penalty) + LARGEST_LOGIT * abs(draw.repetition_penalty - 1)
    return fixed + abs(draw.frequency_penalty) * np.array(highest_counts)
