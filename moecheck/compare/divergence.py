"""How far apart two sets of next-token distributions are, when only their top tokens are known."""

import math
from collections.abc import Mapping

import numpy as np

from moecheck.engines.protocol import NO_TOKEN, Logprobs

# Below this, the mass outside a float32 top-k list is rounding error.
MIN_REST = 1e-6
MIN_PROBABILITY = 1e-300
MIN_LOGPROB = -50.0  # servers write -inf in their own ways
# A near-tie is a margin within this part of the list's range. In nats, every margin of a flat model would be one.
NEAR_TIE_PART = 0.25
# A flipped near-tie in a router can give a token any KL at all. In Granite, 2 in 100 tokens are such.
TRIMMED_SHARE = 0.03
TOKENS_PER_FAR_OFF = 300


def distance(baseline: Logprobs, candidate: Logprobs, is_steady: np.ndarray | None = None) -> dict[str, float]:
    """Every statistic. `tie` is the widest margin by which one side's top token lost on the other side.

    The median KL sees a small change everywhere, the trimmed mean one in some tokens, and the tail a large one in a
    few of the steady ones. The last two statistics see what the KL cannot where the lists hold little of the mass.
    """
    kl = kl_by_token(baseline, candidate)
    margins = [_margins(baseline, candidate), _margins(candidate, baseline)]
    is_changed = (margins[0] > _near_tie(baseline)) | (margins[1] > _near_tie(candidate))
    shift = np.maximum(baseline.chosen, MIN_LOGPROB) - np.maximum(candidate.chosen, MIN_LOGPROB)
    return {
        "median_kl": float(np.median(kl)),
        "trimmed_kl": _trimmed_mean(kl),
        "tail_kl": _tail(kl if is_steady is None else kl[is_steady]),
        "mean_kl": float(kl.mean()),
        "p99_kl": float(np.quantile(kl, 0.99)),
        "max_kl": float(kl.max()),
        "tie": float(np.max(margins)),
        "top_changed": float(is_changed.mean()),
        "chosen_shift": _trimmed_mean(np.abs(shift)),
    }


def far_off_allowed(tokens: int) -> int:
    """How many of so many tokens may have any KL."""
    return 1 + tokens // TOKENS_PER_FAR_OFF


def kl_by_token(baseline: Logprobs, candidate: Logprobs) -> np.ndarray:
    """KL(baseline || candidate) at each position, over the union of both lists and one bucket for the rest.

    A token that one list lacks gets the most that it could have there, so disjoint lists are far apart, not equal.
    """
    p_own, q_own = (np.exp(side.top.astype(np.float64)) for side in (baseline, candidate))
    same = baseline.top_ids[:, :, None] == candidate.top_ids[:, None, :]  # [N, K, K]
    q_there, q_rest = _values_for(p_own, q_own, _last_listed(candidate), same)
    p_there, p_rest = _values_for(q_own, p_own, _last_listed(baseline), same.transpose(0, 2, 1))
    only_candidate = ~same.any(axis=1)
    return _terms(p_own, q_there).sum(1) + (_terms(p_there, q_own) * only_candidate).sum(1) + _terms(p_rest, q_rest)


def list_mass(logprobs: Logprobs) -> float:
    """How much of the probability the lists hold, on average."""
    return float(np.exp(logprobs.top.astype(np.float64)).sum(axis=1).mean())


def is_finite(logprobs: Logprobs) -> np.ndarray:
    return np.isfinite(logprobs.top[:, 0]) & ~np.isnan(logprobs.top).any(axis=1) & ~np.isnan(logprobs.chosen)


def shortfall(logprobs: Logprobs, position: int, token: int) -> float:
    """How far below the top token this one lies, in nats. At least that far, if it is not in the list."""
    return float(logprobs.top[position, 0] - logprob_of(logprobs[position : position + 1], np.array([token]))[0])


def logprob_of(logprobs: Logprobs, tokens: np.ndarray) -> np.ndarray:
    """[N] -> [N]. A token that is not in the list gets the most that it could have."""
    listed = np.where(logprobs.top_ids == tokens[:, None], logprobs.top, -np.inf).max(axis=1)
    return np.maximum(listed, _last_listed(logprobs))


def to_arrays(prefix: str, logprobs: Logprobs) -> dict[str, np.ndarray]:
    return {f"{prefix}/{name}": array for name, array in vars(logprobs).items()}


def from_arrays(prefix: str, arrays: Mapping[str, np.ndarray]) -> Logprobs:
    return Logprobs(*(arrays[f"{prefix}/{name}"] for name in ("top_ids", "top", "chosen")))


def _trimmed_mean(values: np.ndarray) -> float:
    kept = np.sort(values)[: -math.ceil(TRIMMED_SHARE * len(values))]
    return float(kept.mean()) if len(kept) else 0.0


def _tail(kl: np.ndarray) -> float:
    """The largest, after those that may be anything. It is over a limit if more tokens than those are."""
    return float(np.sort(kl)[: -far_off_allowed(len(kl))].max(initial=0.0))


def _margins(logprobs: Logprobs, other: Logprobs) -> np.ndarray:
    """[N]: how far below the top the other side's top token lies."""
    return logprobs.top[:, 0] - np.maximum(logprob_of(logprobs, other.top_ids[:, 0]), MIN_LOGPROB)


def _near_tie(logprobs: Logprobs) -> np.ndarray:
    return NEAR_TIE_PART * (logprobs.top[:, 0] - np.maximum(_last_listed(logprobs), MIN_LOGPROB))


def _last_listed(logprobs: Logprobs) -> np.ndarray:
    """[N]: the logprob that bounds every token outside the list."""
    return np.where(logprobs.top_ids == NO_TOKEN, np.inf, logprobs.top.astype(np.float64)).min(axis=1)


def _values_for(
    asking: np.ndarray, known: np.ndarray, last: np.ndarray, same: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`known`'s probabilities for the tokens in `asking`'s list, and the mass that is left after that."""
    rest = np.maximum(1 - known.sum(axis=1), MIN_REST)
    bounds = np.where(same.any(axis=2), 0.0, np.minimum(asking, np.exp(last)[:, None]))
    bounds *= np.minimum(1, rest / np.maximum(bounds.sum(axis=1), MIN_PROBABILITY))[:, None]
    return (same * known[:, None, :]).sum(axis=2) + bounds, np.maximum(rest - bounds.sum(axis=1), MIN_REST)


def _terms(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """p log(p/q) - p + q sums to the KL too, and no term is negative, so rounding cannot cancel a difference."""
    p, q = np.maximum(p, MIN_PROBABILITY), np.maximum(q, MIN_PROBABILITY)
    return np.maximum(p * np.log(p / q) - p + q, 0)
