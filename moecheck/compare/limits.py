"""The limit of one statistic: a multiple of the measured noise, never under its floor and never over its cap."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moecheck.compare.verdict import percent

# From fine to coarse. TF32 has fp16's precision, and so the same column in the tables below.
ARITHMETICS = ("float32", "TF32", "float16", "bfloat16", "8-bit activations", "4-bit activations")
COLUMNS = (0, 1, 1, 2, 3, 4)


def _table(**rows: tuple[float, ...]) -> dict[str, dict[str, float]]:
    columns = zip(ARITHMETICS, COLUMNS, strict=True)
    return {dtype: {name: row[column] for name, row in rows.items()} for dtype, column in columns}


# docs/checks.md gives the reasons for these values.
FLOORS = _table(
    median_kl=(1e-5, 2e-4, 2e-3, 6e-3, 0.05),
    trimmed_kl=(5e-5, 4e-4, 4e-3, 0.012, 0.1),
    probe_kl=(1e-4, 8e-4, 6e-3, 0.03, 0.25),
    tail_kl=(5e-3, 0.05, 0.3, 1.0, 4.0),
    tie=(0.2, 0.5, 1.0, 2.0, 4.0),
    top_changed=(0.01, 0.02, 0.05, 0.1, 0.25),
    departure=(0.02, 0.05, 0.15, 0.3, 0.6),
    first_departure=(1e-4, 0.01, 0.05, 0.1, 0.3),
    rerouted=(0.05, 0.1, 0.2, 0.4, 0.7),
)
# In the floors' place, where the model's response to rounding was not measured.
DEFAULTS = _table(
    median_kl=(1e-5, 6e-4, 6e-3, 0.016, 0.15),
    trimmed_kl=(5e-5, 1.2e-3, 0.012, 0.03, 0.3),
    probe_kl=(1e-4, 2.4e-3, 0.018, 0.07, 0.6),
    tail_kl=(5e-3, 0.5, 2.0, 6.0, 12.0),
    tie=(0.2, 0.75, 1.5, 3.0, 4.0),
    top_changed=(0.01, 0.05, 0.075, 0.1, 0.25),
    departure=(0.02, 0.2, 0.4, 0.6, 0.85),
    first_departure=(1e-4, 0.05, 0.25, 0.5, 0.85),
    rerouted=(0.05, 0.5, 0.8, 0.9, 0.95),
)
CAPS = _table(
    median_kl=(4e-4, 8e-3, 0.04, 0.08, 0.3),
    trimmed_kl=(2e-3, 0.016, 0.08, 0.16, 0.8),
    probe_kl=(4e-3, 0.03, 0.12, 0.3, 1.5),
    tail_kl=(0.2, 2.0, 6.0, 12.0, 20.0),
    tie=(2.0, 3.0, 5.0, 6.0, 8.0),
    top_changed=(0.04, 0.1, 0.15, 0.2, 0.3),
    departure=(0.08, 0.2, 0.4, 0.6, 0.85),
    first_departure=(0.08, 0.2, 0.4, 0.6, 0.85),
    rerouted=(0.2, 0.5, 0.8, 0.9, 0.95),
)

NOISE_MULTIPLE = 4
# Over a thousand tokens these vary little between healthy runs, and so need less headroom.
STEADY_NOISE_MULTIPLES = {"median_kl": 2, "trimmed_kl": 2, "probe_kl": 3}
# Of the defaults. Two precisions share no rounding, so their distances from the exact model add up.
ACROSS_MULTIPLE = 2
# The tail is lighter there: the tokens are the model's own, and none of them surprises it.
FEW_TOKENS_MULTIPLES = {"median_kl": 3, "trimmed_kl": 3, "top_changed": 3, "tie": 2, "tail_kl": 0.75}
FEW_TOKENS_CAP_MULTIPLES = {"median_kl": 2, "trimmed_kl": 2, "top_changed": 2}
# A median or a mean this many times its floor is no noise: one of the two ways of computing is broken.
MAX_NOISE = 10

DITHERED = "dithered"  # a key of the stored noise: the statistics of the model's response to rounding
# A baseline that was stored without a statistic's noise has that of its nearest kin.
STORED_KIN = {"trimmed_kl": "mean_kl", "probe_kl": "mean_kl", "tail_kl": "p99_kl"}

# Shares of tokens, or of a layer's output. The other statistics are in nats.
SHARES = ("top_changed", "divergence_rate", "departure", "first_departure", "rerouted")
LABELS = {
    "median_kl": "median {kl}",
    "trimmed_kl": "trimmed mean {kl}",
    "mean_kl": "mean {kl}",
    "probe_kl": "worst probe's median {kl}",
    "tail_kl": "tail {kl}",
    "tie": "margin of a changed top token",
    "top_changed": "share of top tokens changed beyond a near-tie",
    "chosen_shift": "mean shift of the chosen tokens' logprobs",
    "divergence_rate": "share of tokens at which replies diverge",
    "departure": "median departure of a layer",
    "rerouted": "share of tokens that a layer reroutes",
}

Noise = Mapping[str, Any]  # as a baseline's header has it


@dataclass(frozen=True)
class Limit:
    value: float
    origin: str

    def shown(self, statistic: str) -> str:
        return f"{with_unit(statistic, self.value)} ({self.origin})"


@dataclass(frozen=True)
class Scale:
    """The limits of one arithmetic, for a thousand tokens or for a few dozen."""

    dtype: str
    few_tokens: bool = False

    def within(self, statistic: str, noise: Noise) -> Limit:
        """For two runs of one precision. A repeat of a server is no measurement, since it may round just the same."""
        seen = noise_of(statistic, noise)
        if DITHERED in noise:
            return self.measured(statistic, seen)
        return wider(self.default(statistic), self.measured(statistic, seen))

    def across(self, statistic: str, noise: Noise, reason: str) -> Limit:
        """The noise was measured within the baseline's own precision, so it can only widen the limit."""
        default = self.default(statistic)
        widened = Limit(ACROSS_MULTIPLE * default.value, f"{ACROSS_MULTIPLE} x {default.origin}: {reason}")
        return wider(self.capped(statistic, widened), self.measured(statistic, noise_of(statistic, noise)))

    def measured(self, statistic: str, noise: float) -> Limit:
        multiple = NOISE_MULTIPLE if self.few_tokens else STEADY_NOISE_MULTIPLES.get(statistic, NOISE_MULTIPLE)
        origin = f"{multiple} x the baseline's noise of {with_unit(statistic, noise)}"
        return self.capped(statistic, wider(self.floor(statistic), Limit(multiple * noise, origin)))

    def floor(self, statistic: str) -> Limit:
        return self._from_table(FLOORS, statistic, "floor")

    def default(self, statistic: str) -> Limit:
        return self._from_table(DEFAULTS, statistic, "default")

    def cap(self, statistic: str) -> float:
        multiple = FEW_TOKENS_CAP_MULTIPLES.get(statistic, 1) if self.few_tokens else 1
        return multiple * CAPS[self.dtype][statistic]

    def capped(self, statistic: str, limit: Limit) -> Limit:
        if limit.value <= self.cap(statistic):
            return limit
        return Limit(self.cap(statistic), f"the {self.dtype} cap, in place of {with_unit(statistic, limit.value)}")

    def _from_table(self, table: dict[str, dict[str, float]], statistic: str, name: str) -> Limit:
        multiple = FEW_TOKENS_MULTIPLES.get(statistic, 1) if self.few_tokens else 1
        return self.capped(statistic, Limit(multiple * table[self.dtype][statistic], f"the {self.dtype} {name}"))


def as_dithered(response: Mapping[str, float]) -> dict[str, Any]:
    """As stored noise. A response of zero is no measurement: the dither has not reached what the engine reads."""
    return {DITHERED: dict(response)} if response["median_kl"] > 0 else {}


def noise_of(statistic: str, noise: Noise) -> float:
    """The most that any healthy variation of the baseline has shown."""
    repeated = noise.get(statistic, 0.0)
    dithered = noise.get(DITHERED, {}).get(statistic, 0.0)
    of_kin = noise.get(STORED_KIN.get(statistic, statistic), 0.0)
    return max(repeated, dithered, of_kin)


def excess_noise(noise: Noise, dtype: str) -> str | None:
    """Says which statistic of a repeat is too large to be stored as noise, if one is."""
    measured = {name: noise[name] for name in CAPS[dtype] if name in noise}
    if layers := noise.get("layers"):
        measured |= {"departure": max(layers["median"]), "rerouted": max(layers["rerouted"])}
    for name, value in measured.items():
        bound = CAPS[dtype][name]
        if name in ("median_kl", "trimmed_kl"):
            bound = min(bound, MAX_NOISE * FLOORS[dtype][name])
        if not value <= bound:
            found, most = with_unit(name, value), with_unit(name, bound)
            return f"the {label(name)} is {found}, and the noise of {dtype} is at most {most}"
    return None


def describe_response(noise: Noise, dtype: str) -> str:
    """For whoever records a baseline."""
    if DITHERED not in noise:
        return (
            f"The model's response to rounding was not measured, so the {dtype} defaults are the limits. "
            "It is measured on transformers, and on a vLLM or SGLang that moecheck starts with its agent."
        )
    response = with_unit("median_kl", noise[DITHERED]["median_kl"])
    limit = Scale(dtype).within("median_kl", noise)
    return f"Rounding alone gives this model a median KL of {response}. Its limit is {limit.shown('median_kl')}."


def wider(first: Limit, second: Limit) -> Limit:
    return first if first.value >= second.value else second


def with_unit(statistic: str, value: float) -> str:
    return percent(value) if statistic in SHARES else f"{value:.2g} nats"


def label(statistic: str, top_k: int | None = None) -> str:
    return LABELS[statistic].format(kl=f"top-{top_k} KL" if top_k else "KL")
