"""Finding the first MoE layer whose output departs from the baseline's, and whether its routing changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moecheck.compare.limits import FLOORS, NOISE_MULTIPLE
from moecheck.compare.verdict import Finding
from moecheck.engines.protocol import LayerTrace

# Naming a layer after a failure needs less evidence than failing a run on it.
NAMING_SHARE = 0.05

Noise = dict[str, list[float]]


@dataclass(frozen=True)
class Departures:
    """By layer, [L]."""

    median: np.ndarray  # of the tokens' relative change in output: a few flipped near-ties do not move it
    mean: np.ndarray  # of the same, each capped at 1: it sees a fault of one rare expert
    rerouted: np.ndarray  # share of tokens with other experts
    reweighted: np.ndarray  # mean relative change in the router's weights

    def as_noise(self) -> Noise:
        return {name: [float(f"{value:.3g}") for value in values] for name, values in vars(self).items()}


def departures(reference: LayerTrace, candidate: LayerTrace) -> Departures:
    change = relative_change(reference.sketch, candidate.sketch)
    same_shape = reference.routing.shape == candidate.routing.shape
    rerouted = (reference.routing != candidate.routing).any(axis=2) if same_shape else np.ones_like(change)
    reweighted = relative_change(reference.routing_weights, candidate.routing_weights)
    return Departures(np.median(change, axis=0), change.mean(axis=0), rerouted.mean(axis=0), reweighted.mean(axis=0))


def past_limit(found: Departures, noise: Noise, dtype: str) -> np.ndarray:
    """[L]. Up to the first layer that reroutes a token, no flipped near-tie has disturbed anything: less can count."""
    undisturbed = np.concatenate([[0], found.rerouted[:-1]]).cumsum() == 0
    floors = np.where(undisturbed, FLOORS[dtype]["first_departure"], FLOORS[dtype]["departure"])
    return found.median > np.maximum(floors, NOISE_MULTIPLE * np.array(noise["median"]))


def first_departure(found: Departures, noise: Noise, dtype: str, layers: Sequence[int]) -> Finding | None:
    def stands_out(name: str, least: float) -> np.ndarray:
        return getattr(found, name) > np.maximum(least, NOISE_MULTIPLE * np.array(noise[name]))

    least = NAMING_SHARE * FLOORS[dtype]["departure"]
    departing = np.flatnonzero(stands_out("mean", least) | past_limit(found, noise, dtype))
    if not len(departing):
        return None
    first = departing[0]
    size = f"Layer {layers[first]} is the first to depart from the baseline, by {found.mean[first]:.2%} a token"
    if stands_out("rerouted", least)[first] or stands_out("reweighted", found.mean[first] / 20)[first]:
        how = (
            f"{found.rerouted[first]:.1%} of tokens go to other experts, weights move by {found.reweighted[first]:.2%}"
        )
        return Finding(f"{size}. Its routing changed: {how}.", "routing changed", [layers[first]])
    return Finding(f"{size}. Its routing is unchanged: look at its experts.", "layer output changed", [layers[first]])


def relative_change(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """[T, L, few] twice -> [T, L]. So few numbers can be near zero by chance, hence the layer's typical size."""
    reference, candidate = reference.astype(np.float32), candidate.astype(np.float32)
    sizes = np.linalg.norm(reference, axis=2)
    sizes = np.maximum(np.maximum(sizes, np.median(sizes, axis=0)), np.finfo(np.float32).tiny)
    return np.minimum(np.nan_to_num(np.linalg.norm(candidate - reference, axis=2) / sizes, nan=1.0), 1.0)
