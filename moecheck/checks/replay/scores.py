"""The probes' scores as they are stored, and how far two sets of them are apart."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from moecheck.checks.probes import TOP_K
from moecheck.compare import departure
from moecheck.compare.divergence import distance, from_arrays, kl_by_token
from moecheck.compare.gating import Gate
from moecheck.compare.limits import Noise
from moecheck.engines.protocol import LayerTrace, Logprobs
from moecheck.store.snapshot import Measurement
from moecheck.store.validation import Size, Stored, logprob_positions, require, require_each_once

GATE = Gate(("median_kl", "trimmed_kl", "probe_kl", "tail_kl", "top_changed"), TOP_K)
TRACE_PARTS = [part.name for part in fields(LayerTrace)]
MIN_PROBE_TOKENS = 32  # for a median of its own: unsteady tokens come in runs, and can fill half of a shorter one
UNSTEADY = "unsteady"  # a key of the stored noise: by probe, the positions that rounding alone moves far
SHORT_CONTEXT = "short_context"  # a key of `about`: the context length, if the baseline's long probe did not fit in it


class TraceAbout(Stored):
    layers: list[int]
    experts: PositiveInt


class ProbesAbout(Stored):
    text_window: PositiveInt = 1
    short_context: PositiveInt = 1


class ReplayGate(Stored):
    max_mean_kl: Size | None = None


class ProbeRecord(Stored):
    id: str
    start: NonNegativeInt = 0  # the position of the first of `tokens`
    tokens: list[str]
    likeliest: list[str] = Field(min_length=1)


class Comparison:
    """The candidate's probes against the same ones of the baseline, which may have more."""

    def __init__(self, baseline: Measurement, candidate: Measurement, noise: Noise) -> None:
        ids, unsteady = probe_ids(candidate), noise.get(UNSTEADY, {})
        self.baseline, self.candidate = logprobs_of(baseline, ids), logprobs_of(candidate, ids)
        self._lengths = {probe["id"]: len(probe["likeliest"]) for probe in candidate.records}
        self.places = [(id, position) for id, length in self._lengths.items() for position in range(length)]
        self.is_steady = np.array([position not in unsteady.get(id, ()) for id, position in self.places])
        self.kl = kl_by_token(self.baseline, self.candidate)

    def distance(self) -> dict[str, float]:
        worst_probe = max(self.probe_medians().values(), default=0.0)
        return distance(self.baseline, self.candidate, self.is_steady) | {"probe_kl": worst_probe}

    def gated(self) -> dict[str, float]:
        found = self.distance()
        return {name: found[name] for name in GATE.statistics}

    def probe_medians(self) -> dict[str, float]:
        """A fault in the calls of one size touches only some probes."""
        ends = np.cumsum(list(self._lengths.values()))
        by_probe = zip(self._lengths, np.split(self.kl, ends[:-1]), strict=True)
        return {id: float(np.median(kl)) for id, kl in by_probe if len(kl) >= MIN_PROBE_TOKENS}

    def is_identical(self) -> bool:
        return all(map(np.array_equal, vars(self.baseline).values(), vars(self.candidate).values()))


def noise_between(baseline: Measurement, healthy: Measurement) -> dict[str, Any]:
    healthy = shared_part(healthy, baseline)
    ids = probe_ids(healthy)
    noise: dict[str, Any] = Comparison(baseline, healthy, baseline.header.noise).gated()
    if (trace := layer_trace(baseline, ids)) and (other := layer_trace(healthy, ids)):
        noise["layers"] = departure.departures(trace, other).as_noise()
    return noise


def probe_ids(measurement: Measurement) -> list[str]:
    return [record["id"] for record in measurement.records]


def shared_part(measurement: Measurement, *others: Measurement) -> Measurement:
    """With only the probes that all the others have too."""
    shared = set(probe_ids(measurement)).intersection(*map(probe_ids, others))
    return replace(measurement, records=[record for record in measurement.records if record["id"] in shared])


def logprobs_of(measurement: Measurement, ids: Sequence[str]) -> Logprobs:
    return Logprobs.join([from_arrays(id, measurement.arrays) for id in ids])


def layer_trace(measurement: Measurement, ids: Sequence[str]) -> LayerTrace | None:
    if any(f"{id}/sketch" not in measurement.arrays for id in ids):
        return None
    parts = ([measurement.arrays[f"{id}/{part}"] for id in ids] for part in TRACE_PARTS)
    return LayerTrace(*map(np.concatenate, parts))


def validate(measurement: Measurement) -> None:
    ReplayGate.model_validate(measurement.header.gate)
    ProbesAbout.model_validate(measurement.header.about)
    probes = [ProbeRecord.model_validate(record) for record in measurement.records]
    require_each_once([probe.id for probe in probes], measurement.header.protocol.items)
    for probe in probes:
        require(
            logprob_positions(measurement, probe.id) == len(probe.likeliest),
            "a probe and its logprobs differ in length",
        )
        if any(f"{probe.id}/{part}" in measurement.arrays for part in TRACE_PARTS):
            _validate_trace(measurement, probe.id)


def _validate_trace(measurement: Measurement, probe: str) -> None:
    TraceAbout.model_validate(measurement.header.about)
    trace = [measurement.arrays[f"{probe}/{part}"] for part in TRACE_PARTS]
    require(all(part.ndim == 3 and len(part) == len(trace[0]) for part in trace), "a trace is misshapen")
