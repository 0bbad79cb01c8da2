"""The limits of a whole comparison of logprobs: within a precision, across precisions, or with a reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from moecheck.compare.limits import Limit, Noise, Scale, label, wider, with_unit
from moecheck.compare.precision import ARITHMETIC_CEILINGS, CEILINGS, Gap, ceiling

# A KL of k shifts logprobs by about 1.1 sqrt(k), whether or not they are in a list. The rest is headroom.
SHIFT_PER_ROOT_KL = 2.5
# However large the recipe's budget, a model that has nothing in common with the baseline fails.
MAX_TOP_CHANGED = 0.6
FEW_TOKENS_MEAN_MULTIPLE = 5
MIN_LIST_MASS = 0.5

Limits = dict[str, Limit]
Distance = Mapping[str, float]


@dataclass(frozen=True)
class Gate:
    """What one check gates. `chosen_shift` is gated too, and the plain mean where a format's loss has a ceiling."""

    statistics: tuple[str, ...]
    top_k: int
    few_tokens: bool = False

    def within(self, dtype: str, noise: Noise) -> Limits:
        scale = Scale(dtype, self.few_tokens)
        return _with_shift({name: scale.within(name, noise) for name in self.statistics})

    def without_baseline(self, dtype: str) -> Limits:
        """For a run against itself, of a model of which nothing is known yet."""
        return self._widened(dtype, {}, "no noise is known")

    def across(self, gap: Gap, noise: Noise, budget: float | None) -> Limits:
        """The recipe's budget takes the place of the ceiling, whether it is higher or lower."""
        limits = self._widened(gap.coarsest, noise, "the weights differ" if gap.weights else "the precisions differ")
        default = _ceiling(gap)
        if gap.weights:
            limits.pop("tie", None)  # two correct formats can differ by 18 nats in one token
        if not (gap.weights or budget):
            return limits
        if budget and budget > default.value:  # the other limits were not made for so large a loss
            top_changed = Limit(min(budget / 2, MAX_TOP_CHANGED), "from the recipe's budget")
            limits = {"top_changed": wider(limits["top_changed"], top_changed)}
        mean = self._for_this_many_tokens(Limit(budget, "the recipe's budget") if budget else default)
        return limits | {"mean_kl": mean, "chosen_shift": _shift_limit("mean_kl", mean)}

    def from_reference(self, baseline: Distance, slack: Mapping[str, float], minimum: Limits, gap: Gap) -> Limits:
        """`baseline` is the baseline's distance from the reference, and `gap` is between reference and candidate."""
        scale = Scale(gap.coarsest, self.few_tokens)

        def scaled(name: str) -> Limit:
            origin = f"{slack[name]:g} x the baseline's {with_unit(name, baseline[name])} from the reference"
            return Limit(slack[name] * baseline[name], origin)

        limits = {name: scale.capped(name, scaled(name)) for name in self.statistics}
        widest_shift = SHIFT_PER_ROOT_KL * math.sqrt(scale.cap("trimmed_kl"))
        limits["chosen_shift"] = scaled("chosen_shift")
        if limits["chosen_shift"].value > widest_shift:
            limits["chosen_shift"] = Limit(widest_shift, f"from the {gap.coarsest} cap of the trimmed mean KL")
        return {name: wider(minimum[name], limit) for name, limit in limits.items()}

    def excesses(self, distance: Distance, limits: Limits) -> dict[str, str]:
        """By statistic, in words. A figure that is NaN is past its limit."""
        over = [name for name, limit in limits.items() if not distance[name] <= limit.value]
        return {
            name: f"{label(name, self.top_k)} {with_unit(name, distance[name])} is over {limits[name].shown(name)}"
            for name in over
        }

    def describe(self, limits: Limits) -> str:
        return "; ".join(f"{label(name, self.top_k)} {limit.shown(name)}" for name, limit in limits.items())

    def blindness(self, list_mass: float) -> str | None:
        if list_mass >= MIN_LIST_MASS:
            return None
        return (
            f"The top-{self.top_k} lists hold only {list_mass:.1%} of the probability, so their KL understates a "
            "change. The chosen tokens' logprobs and the top tokens are gated too."
        )

    def _widened(self, dtype: str, noise: Noise, reason: str) -> Limits:
        scale = Scale(dtype, self.few_tokens)
        return _with_shift({name: scale.across(name, noise, reason) for name in self.statistics})

    def _for_this_many_tokens(self, mean: Limit) -> Limit:
        if not self.few_tokens:
            return mean
        return Limit(FEW_TOKENS_MEAN_MULTIPLE * mean.value, f"{FEW_TOKENS_MEAN_MULTIPLE} x {mean.origin}")


def _ceiling(gap: Gap) -> Limit:
    """Of the mean KL: what the coarser side may lose."""
    of_arithmetic = Limit(ARITHMETIC_CEILINGS[gap.arithmetic], f"the default ceiling for {gap.arithmetic}")
    if gap.weights is None:
        return of_arithmetic
    origin = f"the default ceiling for {gap.weights} weights"
    if gap.weights not in CEILINGS:
        origin += ", an unknown format that goes by the width in its name"
    return wider(Limit(ceiling(gap.weights), origin), of_arithmetic)


def _with_shift(limits: Limits) -> Limits:
    return limits | {"chosen_shift": _shift_limit("trimmed_kl", limits["trimmed_kl"])}


def _shift_limit(statistic: str, mean: Limit) -> Limit:
    origin = f"{SHIFT_PER_ROOT_KL} x the root of the {label(statistic)}'s limit"
    return Limit(SHIFT_PER_ROOT_KL * math.sqrt(mean.value), origin)
