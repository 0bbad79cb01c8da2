"""What a finished check's records, arrays and header must hold. Checksums catch accidents; this catches the rest.

Keys that are not listed are let through, so that a later version may add some.
"""

import math
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from moecheck.store.snapshot import Manifest, Measurement

Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
LOGPROB_PARTS = ("top_ids", "top", "chosen")
TRACE_PARTS = ("routing", "routing_weights", "sketch")


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True)


class _Deviation(_Shape):
    layer: int
    source: str
    cause: str


class _Coverage(_Shape):
    layers: int
    experts: int


class _Probe(_Shape):
    id: str
    tokens: list[str]
    likeliest: list[str] = Field(min_length=1)


class _Reply(_Shape):
    id: str
    batch_size: PositiveInt
    prompt: str
    text: str
    tokens: list[int]


class _Item(_Shape):
    id: str
    scores: dict[str, float]
    reply: str = ""
    tokens: NonNegativeInt = 0
    garbled: list[str] = []


class _Draft(_Shape):
    id: str
    text: str
    tokens: PositiveInt
    steps: PositiveInt
    margin: float = 0.0


class _TaskGate(_Shape):
    metric: str
    higher_is_better: bool | None
    allowed_drop: Size
    expect: dict[str, Size] | None


def check_manifest(manifest: Manifest) -> None:
    """Raises ValueError."""
    _require(0 < manifest.false_alarm_budget < 0.5, "its false-alarm budget is out of range")
    for name in manifest.files:
        _require(name[:1] not in ("", ".") and not set(name) & set("/\\:\0"), "it lists a file outside its folder")
    for name, header in manifest.checks.items():
        _require(header.kind in ("task", header.repeats or name), "a check goes by another's name")
        _require(header.repeats in (None, *manifest.checks.keys() - {name}), "a check repeats one that is not there")
        _require(all(0 <= number < math.inf for number in _numbers(header.noise)), "its noise is no size")


def check_measurement(measurement: Measurement) -> None:
    """Raises ValueError, or KeyError or TypeError for what is missing."""
    header = measurement.header
    _require(all(isinstance(record, dict) for record in measurement.records), "a record is not an object")
    if header.complete and not header.interruption and header.kind in CHECKS:
        CHECKS[header.kind](measurement)


def _check_audit(measurement: Measurement) -> None:
    _Coverage.model_validate(measurement.header.about["coverage"])
    for record in measurement.records:
        _Deviation.model_validate(record)


def _check_replay(measurement: Measurement) -> None:
    probes = [_Probe.model_validate(record) for record in measurement.records]
    _require_each_once([probe.id for probe in probes], measurement.header.protocol.items)
    for probe in probes:
        _require(_positions(measurement, probe.id) == len(probe.likeliest), "a probe and its logprobs differ in length")
        if any(f"{probe.id}/{part}" in measurement.arrays for part in TRACE_PARTS):
            trace = [measurement.arrays[f"{probe.id}/{part}"] for part in TRACE_PARTS]
            _require(all(a.ndim == 3 and a.shape[:2] == trace[0].shape[:2] for a in trace), "a trace is misshapen")


def _check_golden(measurement: Measurement) -> None:
    protocol = measurement.header.protocol
    names = [f"{reply.id}@{reply.batch_size}" for reply in map(_Reply.model_validate, measurement.records)]
    _require_each_once(names, [f"{id}@{size}" for id in protocol.items for size in protocol.settings["batch_sizes"]])
    paths = ("decode", "prefill") if measurement.header.about.get("prefill", True) else ("decode",)
    for name in names:
        lengths = {_positions(measurement, f"{name}/{path}") for path in paths}
        _require(len(lengths) == 1, "a reply's two sets of logprobs differ in length")


def _check_speculation(measurement: Measurement) -> None:
    _require(0 <= measurement.header.gate["allowed_drop"] < 1, "its allowed drop is out of range")
    ids = [_Draft.model_validate(record).id for record in measurement.records]
    _require_each_once(ids, measurement.header.protocol.items)


def _check_task(measurement: Measurement) -> None:
    _TaskGate.model_validate(measurement.header.gate)
    ids = [_Item.model_validate(record).id for record in measurement.records]
    _require_each_once(ids, measurement.header.protocol.items)


CHECKS = {
    "audit": _check_audit,
    "replay": _check_replay,
    "golden": _check_golden,
    "speculation": _check_speculation,
    "task": _check_task,
}


def _positions(measurement: Measurement, name: str) -> int:
    ids, top, chosen = (measurement.arrays[f"{name}/{part}"] for part in LOGPROB_PARTS)
    fit = ids.shape == top.shape and top.ndim == 2 and top.shape[1] > 0 and chosen.shape == top.shape[:1]
    _require(fit and top.dtype.kind == chosen.dtype.kind == "f", "its logprobs are misshapen")
    # They would overflow into a KL of NaN, which is over no limit.
    _require(not (top > 1).any(), "it has logprobs far above zero")
    return len(chosen)


def _require_each_once(found: list[str], listed: Iterable[str]) -> None:
    _require(bool(found) and sorted(found) == sorted(listed), "its records are not the items that the manifest lists")


def _numbers(value: Any) -> Iterable[float]:
    if isinstance(value, dict | list):
        return (n for item in (value.values() if isinstance(value, dict) else value) for n in _numbers(item))
    return [value] if isinstance(value, int | float) else []


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
