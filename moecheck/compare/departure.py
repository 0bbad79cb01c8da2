"""Gating each MoE layer's output and routing, and naming the first layer that departs from the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moecheck.causes import Cause
from moecheck.compare.limits import CAPS, FLOORS, NOISE_MULTIPLE, Limit, Scale, wider
from moecheck.compare.verdict import Finding, named, percent
from moecheck.engines.protocol import LayerTrace

# Naming a layer after a failure needs less evidence than failing a run on it.
NAMING_SHARE = 0.05
# An earlier layer whose output moves by x explains up to this many x of rerouted tokens.
MAX_REROUTED_PER_DEPARTURE = 10
# Near-ties fall both ways, so an expert gains about as many tokens as it loses. A drift is a net change of this many
# standard deviations, and of this part of the limit on rerouted tokens.
MAX_DRIFT_Z, MAX_DRIFT_PART = 4.5, 0.1
# In one layer alone, a frequent token that lies on a near-tie can look like a drift.
MIN_DRIFTING_LAYERS = 2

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


@dataclass(frozen=True)
class LayerLimits:
    dtype: str
    noise: Noise | None
    across_precisions: bool = False

    def of(self, statistic: str, layer: int) -> Limit:
        limit = self.measured(statistic, layer)
        if self.across_precisions or self.noise is None:
            return wider(limit, Scale(self.dtype).default(statistic))
        return limit

    def measured(self, statistic: str, layer: int) -> Limit:
        """From the floor and the stored noise alone."""
        stored = "rerouted" if statistic == "rerouted" else "median"
        return Scale(self.dtype).measured(statistic, self.noise[stored][layer] if self.noise else 0.0)


def departures(baseline: LayerTrace, candidate: LayerTrace) -> Departures:
    change = relative_change(baseline.sketch, candidate.sketch)
    same_shape = baseline.routing.shape == candidate.routing.shape
    rerouted = (baseline.routing != candidate.routing).any(axis=2) if same_shape else np.ones_like(change)
    reweighted = relative_change(baseline.routing_weights, candidate.routing_weights)
    return Departures(np.median(change, axis=0), change.mean(axis=0), rerouted.mean(axis=0), reweighted.mean(axis=0))


def judge_layers(
    baseline: LayerTrace, candidate: LayerTrace, limits: LayerLimits, layers: Sequence[int], has_failed: bool
) -> Finding | None:
    """A finding if a layer is past a limit, or if the logprobs have failed and a layer stands out."""
    found = departures(baseline, candidate)
    moved = _outputs_past_limit(found, limits)
    misrouted = _drifts(baseline, candidate, limits, layers) | _rerouted_past_limit(found, limits)
    if not (moved or misrouted or has_failed):
        return None

    minimum = NAMING_SHARE * FLOORS[limits.dtype]["departure"]
    if limits.across_precisions:  # every layer departs a little
        minimum = FLOORS[limits.dtype]["departure"]
    explaining = found.rerouted[min(misrouted)] / MAX_REROUTED_PER_DEPARTURE if misrouted else 0.0
    standing_out = np.flatnonzero(_stands_out(found, limits.noise, "mean", max(minimum, explaining))).tolist()
    first = min([*standing_out, *moved, *misrouted], default=None)
    if first is None:
        return None

    message = (
        f"Layer {layers[first]} is the first to depart from the baseline, "
        f"by {percent(found.mean[first])} of its output on average."
    )
    if first in misrouted:
        message += f" Its routing changed beyond near-ties: {misrouted[first]}."
        return Finding(message, Cause.ROUTING_CHANGED, [layers[first]])
    if moved:
        message += f" In layer {layers[min(moved)]}, {moved[min(moved)]}."
    elif misrouted:
        message += f" In layer {layers[min(misrouted)]}, {misrouted[min(misrouted)]}."
    is_rerouted = _stands_out(found, limits.noise, "rerouted", minimum)[first]
    is_reweighted = _stands_out(found, limits.noise, "reweighted", found.mean[first] / 20)[first]
    if is_rerouted or is_reweighted:
        message += (
            f" The routing of layer {layers[first]} changed: {found.rerouted[first]:.1%} of tokens go to other "
            f"experts, weights move by {found.reweighted[first]:.2%}."
        )
        return Finding(message, Cause.ROUTING_CHANGED, [layers[first]])
    message += f" The routing of layer {layers[first]} is unchanged: look at its experts."
    return Finding(message, Cause.LAYER_OUTPUT_CHANGED, [layers[first]])


def relative_change(baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """[T, L, few] twice -> [T, L]. So few numbers can be near zero by chance, hence the layer's typical size."""
    baseline, candidate = baseline.astype(np.float32), candidate.astype(np.float32)
    sizes = np.linalg.norm(baseline, axis=2)
    sizes = np.maximum(np.maximum(sizes, np.median(sizes, axis=0)), np.finfo(np.float32).tiny)
    return np.minimum(np.nan_to_num(np.linalg.norm(candidate - baseline, axis=2) / sizes, nan=1.0), 1.0)


def _outputs_past_limit(found: Departures, limits: LayerLimits) -> dict[int, str]:
    """By the layer's position, the reason. Until a token is rerouted, no near-tie has disturbed anything."""
    reasons = {}
    for layer, median in enumerate(found.median):
        limit = limits.of("departure" if found.rerouted[:layer].any() else "first_departure", layer)
        if median > limit.value:
            reasons[layer] = f"the median departure of {percent(median)} is over {limit.shown('departure')}"
    return reasons


def _rerouted_past_limit(found: Departures, limits: LayerLimits) -> dict[int, str]:
    """A model with hundreds of experts has many near-ties, but has them in all its layers."""
    typical = float(np.quantile(found.rerouted, 0.5, method="lower"))
    cap = CAPS[limits.dtype]["rerouted"]
    usual = Limit(min(NOISE_MULTIPLE * typical, cap), f"from {percent(typical)} in other layers")
    reasons = {}
    for layer, share in enumerate(found.rerouted):
        limit = wider(limits.of("rerouted", layer), usual)
        if share > limit.value:
            reasons[layer] = f"{share:.1%} of tokens go to other experts, a share over {limit.shown('rerouted')}"
    return reasons


def _drifts(baseline: LayerTrace, candidate: LayerTrace, limits: LayerLimits, layers: Sequence[int]) -> dict[int, str]:
    """The layers in which some expert gains or loses tokens too one-sidedly for near-ties."""
    if baseline.routing.shape != candidate.routing.shape:
        return {}
    experts = int(max(baseline.routing.max(), candidate.routing.max())) + 1
    reasons = {}
    for layer in range(baseline.routing.shape[1]):
        before, after = baseline.routing[:, layer], candidate.routing[:, layer]  # [T, top_k]
        same = before[:, :, None] == after[:, None, :]
        lost = np.bincount(before[~same.any(axis=2)], minlength=experts)
        gained = np.bincount(after[~same.any(axis=1)], minlength=experts)
        by_chance = MAX_DRIFT_Z * np.sqrt(gained + lost)
        by_share = MAX_DRIFT_PART * limits.measured("rerouted", layer).value * len(before)
        excess = np.abs(gained - lost) - np.maximum(by_chance, by_share)
        expert = int(excess.argmax())
        if excess[expert] > 0:
            reasons[layer] = f"expert {expert} gains {gained[expert]} tokens and loses {lost[expert]}"
    if len(reasons) < MIN_DRIFTING_LAYERS:
        return {}
    where = named("layer", [layers[layer] for layer in reasons])
    return {layer: f"{reason}, while near-ties fall both ways (so in {where})" for layer, reason in reasons.items()}


def _stands_out(found: Departures, noise: Noise | None, name: str, minimum: float) -> np.ndarray:
    measured = np.array(noise[name]) if noise else 0.0
    return getattr(found, name) > np.maximum(minimum, NOISE_MULTIPLE * measured)
