"""The limits of a whole comparison of logprobs: within a precision, across precisions, or with a reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from moecheck.compare.limits import (
    FEW_TOKENS_FLOOR_MULTIPLE,
    Limit,
    cap_for,
    capped,
    label,
    limit_for,
    unmeasured_limit,
    wider,
    with_unit,
)
from moecheck.compare.precision import CEILINGS, Gap, ceiling

# A KL of k shifts logprobs by about 1.1 sqrt(k), whether or not they are in a list. The rest is headroom.
SHIFT_PER_ROOT_KL = 2.5
# However large the recipe's budget, a model that has nothing in common with the baseline fails.
MAX_TOP_CHANGED = 0.6
# Two correct formats can differ by 18 nats in one token.
SINGLE_TOKEN = ("max_kl", "tie")
MIN_LIST_MASS = 0.5

Limits = dict[str, Limit]
Distance = Mapping[str, float]
Noise = Mapping[str, float] | None


@dataclass(frozen=True)
class Gate:
    """What one check gates. `chosen_shift` is gated too: its limit follows that of the mean KL."""

    statistics: tuple[str, ...]
    top_k: int
    few_tokens: bool = False

    def within(self, dtype: str, noise: Noise) -> Limits:
        limits = {name: limit_for(name, dtype, noise, self.few_tokens) for name in self.statistics}
        return with_mean(limits, limits["mean_kl"])

    def across(self, gap: Gap, noise: Noise, budget: float | None) -> Limits:
        """The recipe's budget takes the place of the default mean, whether it is higher or lower."""
        names = [name for name in self.statistics if not (gap.weights and name in SINGLE_TOKEN)]
        reason = "the weights differ" if gap.weights else "the precisions differ"
        limits = {name: self._across(name, gap.coarsest, noise, reason) for name in names}
        mean = self._across("mean_kl", gap.arithmetic, noise, "the precisions differ")
        if gap.weights:
            mean = wider(self._ceiling(gap.weights, gap.coarsest), mean)
        if not budget:
            return with_mean(limits, mean)
        allowed = self._for_this_many_tokens(Limit(budget, "the recipe's budget"))
        if allowed.value > mean.value:  # the other defaults were not made for so large a loss
            top_changed = Limit(min(budget / 2, MAX_TOP_CHANGED), "from the recipe's budget")
            limits = {"top_changed": wider(limits["top_changed"], top_changed)}
        return with_mean(limits, allowed)

    def from_reference(self, baseline: Distance, slack: Mapping[str, float], minimum: Limits, gap: Gap) -> Limits:
        """`baseline` is the baseline's distance from the reference, and `gap` is between reference and candidate."""

        def scaled(name: str) -> Limit:
            origin = f"{slack[name]:g} x the baseline's {with_unit(name, baseline[name])} from the reference"
            return Limit(slack[name] * baseline[name], origin)

        limits = {name: capped(scaled(name), name, gap.coarsest, self.few_tokens) for name in self.statistics}
        widest_shift = SHIFT_PER_ROOT_KL * math.sqrt(cap_for("mean_kl", gap.coarsest, self.few_tokens))
        limits["chosen_shift"] = scaled("chosen_shift")
        if limits["chosen_shift"].value > widest_shift:
            limits["chosen_shift"] = Limit(widest_shift, f"from the {gap.coarsest} cap of the mean KL")
        return {name: wider(minimum[name], limit) for name, limit in limits.items()}

    def excesses(self, distance: Distance, limits: Limits) -> list[str]:
        """A figure that is NaN is past its limit."""
        over = [name for name, limit in limits.items() if not distance[name] <= limit.value]
        return [
            f"{label(name, self.top_k)} {with_unit(name, distance[name])} is over {limits[name].shown(name)}"
            for name in over
        ]

    def describe(self, limits: Limits) -> str:
        return "; ".join(f"{label(name, self.top_k)} {limit.shown(name)}" for name, limit in limits.items())

    def blindness(self, list_mass: float) -> str | None:
        if list_mass >= MIN_LIST_MASS:
            return None
        return (
            f"The top-{self.top_k} lists hold only {list_mass:.1%} of the probability, so their KL understates a "
            "change. The chosen tokens' logprobs and the top tokens are gated too."
        )

    def _across(self, name: str, dtype: str, noise: Noise, reason: str) -> Limit:
        """A baseline's noise was measured within its own precision, so it can only widen the limit."""
        unmeasured = unmeasured_limit(name, dtype, reason, self.few_tokens)
        return wider(unmeasured, limit_for(name, dtype, noise, self.few_tokens))

    def _ceiling(self, quant: str, dtype: str) -> Limit:
        origin = f"the default ceiling for {quant} weights"
        if quant not in CEILINGS:
            origin += ", an unknown format that goes by the width in its name"
        return capped(self._for_this_many_tokens(Limit(ceiling(quant), origin)), "mean_kl", dtype, self.few_tokens)

    def _for_this_many_tokens(self, mean: Limit) -> Limit:
        if not self.few_tokens:
            return mean
        multiple = FEW_TOKENS_FLOOR_MULTIPLE["mean_kl"]
        return Limit(multiple * mean.value, f"{multiple} x {mean.origin}")


def with_mean(limits: Limits, mean: Limit) -> Limits:
    shift = Limit(SHIFT_PER_ROOT_KL * math.sqrt(mean.value), f"{SHIFT_PER_ROOT_KL} x the root of the mean KL's limit")
    return limits | {"mean_kl": mean, "chosen_shift": shift}
