"""Limits on logprob differences: a multiple of the measured noise, and never under the dtype's floor."""

from collections.abc import Mapping
from dataclasses import dataclass

NOISE_MULTIPLE = 4
# With no baseline nothing is known of this model's noise, and in 16 bits it varies widely between models.
UNMEASURED_MULTIPLE = 5
# Noise this many times the floor is no noise: one of the two ways of computing is broken.
MAX_NOISE = 10

# docs/checks.md gives the reasons. `tie` is in nats; a departure is a relative change of one layer's output.
STATISTICS = ("median_kl", "mean_kl", "p99_kl", "max_kl", "tie", "departure", "first_departure")
FLOORS = {
    dtype: dict(zip(STATISTICS, floors, strict=True))
    for dtype, floors in {
        "float32": (1e-5, 2e-4, 5e-3, 0.1, 0.2, 0.02, 1e-4),
        "float16": (2e-4, 2e-3, 0.05, 0.5, 0.5, 0.05, 0.01),
        "bfloat16": (2e-3, 0.01, 0.15, 1.5, 1.0, 0.15, 0.05),
        "8-bit activations": (8e-3, 0.04, 0.6, 4.0, 2.0, 0.3, 0.1),
        "4-bit activations": (0.06, 0.25, 3.0, 8.0, 4.0, 0.6, 0.3),
    }.items()
}
# Two kernels of one quality are not equally far from a reference on a few hundred tokens, least of all in the tail.
REFERENCE_SLACK = {"median_kl": 1.25, "mean_kl": 1.5, "p99_kl": 2.0, "max_kl": 3.0}
LABELS = {"median_kl": "median KL", "mean_kl": "mean KL", "p99_kl": "99th percentile KL", "max_kl": "largest KL"}


@dataclass(frozen=True)
class Limit:
    value: float
    origin: str

    def __str__(self) -> str:
        return f"{self.value:.2g} ({self.origin})"


def limit_for(statistic: str, dtype: str, noise: Mapping[str, float] | None, floor_multiple: float = 1) -> Limit:
    floor = FLOORS[dtype][statistic] * floor_multiple
    if noise is None and dtype != "float32":
        return Limit(UNMEASURED_MULTIPLE * floor, f"{UNMEASURED_MULTIPLE} x the {dtype} floor: no noise was measured")
    measured = (noise or {}).get(statistic, 0.0)
    if NOISE_MULTIPLE * measured > floor:
        return Limit(NOISE_MULTIPLE * measured, f"{NOISE_MULTIPLE} x the baseline's noise of {measured:.2g}")
    return Limit(floor, f"the {dtype} floor")


def limit_from_reference(baseline_distance: float, slack: float, least: Limit) -> Limit:
    if slack * baseline_distance <= least.value:
        return least
    return Limit(slack * baseline_distance, f"{slack:g} x the baseline's {baseline_distance:.2g} from the reference")


def is_too_noisy(noise: Mapping[str, float], dtype: str) -> bool:
    return not all(noise.get(name, 0.0) <= MAX_NOISE * FLOORS[dtype][name] for name in ("median_kl", "mean_kl"))
