"""A snapshot's parts must fit together. Checksums catch accidents; this and each check's `validate`, the rest."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from moecheck.store.encoding import sharing_a_file
from moecheck.store.snapshot import Manifest, Measurement

LOGPROB_PARTS = ("top_ids", "top", "chosen")

Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Stored(BaseModel):
    """The fields that judging reads. Others are let through, so that a later version may add some."""

    model_config = ConfigDict(strict=True)


class LayerNoise(Stored):
    median: list[Size]
    mean: list[Size]
    rerouted: list[Size]
    reweighted: list[Size]


class Statistics(Stored):
    median_kl: Size = 0
    trimmed_kl: Size = 0
    probe_kl: Size = 0
    tail_kl: Size = 0
    mean_kl: Size = 0
    p99_kl: Size = 0
    max_kl: Size = 0
    tie: Size = 0
    top_changed: Size = 0


class Noise(Statistics):
    layers: LayerNoise | None = None
    dithered: Statistics = Statistics()
    unsteady: dict[str, list[int]] = {}


def validate_manifest(manifest: Manifest) -> None:
    """Raises ValueError."""
    require(0 < manifest.false_alarm_budget < 0.5, "its false-alarm budget is out of range")
    require(not sharing_a_file(manifest.checks), "two of its checks were stored in one file")
    for name in manifest.files:
        require(name[:1] not in ("", ".") and not set(name) & set("/\\:\0"), "it lists a file outside its folder")
    for name, header in manifest.checks.items():
        require(header.kind in ("task", header.repeats or name), "a check goes by another's name")
        require(header.repeats in (None, *manifest.checks.keys() - {name}), "a check repeats one that is not there")
        Noise.model_validate(header.noise)


def logprob_positions(measurement: Measurement, name: str) -> int:
    ids, top, chosen = (measurement.arrays[f"{name}/{part}"] for part in LOGPROB_PARTS)
    fit = ids.shape == top.shape and top.ndim == 2 and top.shape[1] > 0 and chosen.shape == top.shape[:1]
    require(fit and top.dtype.kind == chosen.dtype.kind == "f", "its logprobs are misshapen")
    # They would overflow into a KL of NaN, which is over no limit.
    require(not (top > 1).any(), "it has logprobs far above zero")
    return len(chosen)


def require_each_once(found: list[str], listed: Iterable[str]) -> None:
    require(bool(found) and sorted(found) == sorted(listed), "its records are not the items that the manifest lists")


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
