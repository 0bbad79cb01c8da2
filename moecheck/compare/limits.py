"""The limit of one statistic: a multiple of the measured noise, never under its floor and never over its cap."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moecheck.compare.verdict import percent

NOISE_MULTIPLE = 4
# Where nothing measured the noise. Below fp32 it varies widely between models.
UNMEASURED_MULTIPLE = 5
# A median or a mean this many times its floor is no noise: one of the two ways of computing is broken.
MAX_NOISE = 10

# From fine to coarse: the columns of the tables below. docs/checks.md gives the reasons for their values.
ARITHMETICS = ("float32", "float16", "bfloat16", "8-bit activations", "4-bit activations")


def _table(**rows: tuple[float, ...]) -> dict[str, dict[str, float]]:
    return {dtype: {name: row[column] for name, row in rows.items()} for column, dtype in enumerate(ARITHMETICS)}


# Shares of tokens, or of a layer's output. The other statistics are in nats.
SHARES = ("top_changed", "divergence_rate", "departure", "first_departure", "rerouted")
FLOORS = _table(
    median_kl=(1e-5, 2e-4, 2e-3, 8e-3, 0.06),
    mean_kl=(2e-4, 2e-3, 0.01, 0.04, 0.25),
    p99_kl=(5e-3, 0.05, 0.15, 0.6, 3.0),
    max_kl=(0.1, 0.5, 1.5, 4.0, 8.0),
    tie=(0.2, 0.5, 1.0, 2.0, 4.0),
    top_changed=(0.01, 0.02, 0.05, 0.1, 0.25),
    departure=(0.02, 0.05, 0.15, 0.3, 0.6),
    first_departure=(1e-4, 0.01, 0.05, 0.1, 0.3),
    rerouted=(0.05, 0.1, 0.2, 0.4, 0.7),
)
CAPS = _table(
    median_kl=(4e-4, 8e-3, 0.02, 0.05, 0.3),
    mean_kl=(8e-3, 0.04, 0.1, 0.25, 0.8),
    p99_kl=(0.2, 1.0, 2.0, 4.0, 10.0),
    max_kl=(1.0, 4.0, 8.0, 12.0, 24.0),
    tie=(2.0, 3.0, 5.0, 6.0, 8.0),
    top_changed=(0.04, 0.1, 0.15, 0.2, 0.3),
    departure=(0.08, 0.2, 0.4, 0.6, 0.85),
    first_departure=(0.08, 0.2, 0.4, 0.6, 0.85),
    rerouted=(0.2, 0.5, 0.8, 0.9, 0.95),
)
# Over a few dozen tokens, one flipped near-tie in a router moves these much more than over a thousand.
FEW_TOKENS_FLOOR_MULTIPLE = {"median_kl": 5, "mean_kl": 5, "top_changed": 3}
FEW_TOKENS_CAP_MULTIPLE = {"median_kl": 2, "mean_kl": 2, "top_changed": 2}

LABELS = {
    "median_kl": "median {kl}",
    "mean_kl": "mean {kl}",
    "p99_kl": "99th percentile {kl}",
    "max_kl": "largest {kl}",
    "tie": "margin of a changed top token",
    "top_changed": "share of top tokens changed beyond a near-tie",
    "chosen_shift": "mean shift of the chosen tokens' logprobs",
    "divergence_rate": "share of tokens at which replies diverge",
    "departure": "median departure of a layer",
    "rerouted": "share of tokens that a layer reroutes",
}


@dataclass(frozen=True)
class Limit:
    value: float
    origin: str

    def shown(self, statistic: str) -> str:
        return f"{with_unit(statistic, self.value)} ({self.origin})"


def with_unit(statistic: str, value: float) -> str:
    return percent(value) if statistic in SHARES else f"{value:.2g} nats"


def label(statistic: str, top_k: int | None = None) -> str:
    return LABELS[statistic].format(kl=f"top-{top_k} KL" if top_k else "KL")


def limit_for(statistic: str, dtype: str, noise: Mapping[str, float] | None, few_tokens: bool = False) -> Limit:
    """With empty noise it is the floor. With None, or a baseline that is older than the statistic, it is unmeasured."""
    if noise is None or (noise and statistic not in noise):
        return unmeasured_limit(statistic, dtype, "no noise was measured", few_tokens)
    floor, measured = _floor(statistic, dtype, few_tokens), noise.get(statistic, 0.0)
    limit = Limit(floor, f"the {dtype} floor")
    if NOISE_MULTIPLE * measured > floor:
        origin = f"{NOISE_MULTIPLE} x the baseline's noise of {with_unit(statistic, measured)}"
        limit = Limit(NOISE_MULTIPLE * measured, origin)
    return capped(limit, statistic, dtype, few_tokens)


def unmeasured_limit(statistic: str, dtype: str, reason: str, few_tokens: bool = False) -> Limit:
    floor = _floor(statistic, dtype, few_tokens)
    if dtype == "float32":
        return Limit(floor, f"the {dtype} floor")
    limit = Limit(UNMEASURED_MULTIPLE * floor, f"{UNMEASURED_MULTIPLE} x the {dtype} floor: {reason}")
    return capped(limit, statistic, dtype, few_tokens)


def cap_for(statistic: str, dtype: str, few_tokens: bool = False) -> float:
    multiple = FEW_TOKENS_CAP_MULTIPLE.get(statistic, 1) if few_tokens else 1
    return multiple * CAPS[dtype][statistic]


def capped(limit: Limit, statistic: str, dtype: str, few_tokens: bool = False) -> Limit:
    cap = cap_for(statistic, dtype, few_tokens)
    if limit.value <= cap:
        return limit
    return Limit(cap, f"the {dtype} cap, in place of {with_unit(statistic, limit.value)}")


def wider(first: Limit, second: Limit) -> Limit:
    return first if first.value >= second.value else second


def excess_noise(noise: Mapping[str, Any], dtype: str) -> str | None:
    """Says which statistic is too large to be stored as noise, if one is."""
    measured = {name: noise[name] for name in CAPS[dtype] if name in noise}
    if layers := noise.get("layers"):
        measured |= {"departure": max(layers["median"]), "rerouted": max(layers["rerouted"])}
    for name, value in measured.items():
        bound = CAPS[dtype][name]
        if name in ("median_kl", "mean_kl"):
            bound = min(bound, MAX_NOISE * FLOORS[dtype][name])
        if not value <= bound:
            found, most = with_unit(name, value), with_unit(name, bound)
            return f"the {label(name)} is {found}, and the noise of {dtype} is at most {most}"
    return None


def _floor(statistic: str, dtype: str, few_tokens: bool) -> float:
    multiple = FEW_TOKENS_FLOOR_MULTIPLE.get(statistic, 1) if few_tokens else 1
    return multiple * FLOORS[dtype][statistic]
