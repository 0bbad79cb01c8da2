"""A finished check's header, records and arrays must fit together. Checksums catch accidents; this, the rest."""

from collections.abc import Iterable

from moecheck.store import fields
from moecheck.store.encoding import sharing_a_file
from moecheck.store.snapshot import Manifest, Measurement

LOGPROB_PARTS = ("top_ids", "top", "chosen")
TRACE_PARTS = ("routing", "routing_weights", "sketch")


def check_manifest(manifest: Manifest) -> None:
    """Raises ValueError."""
    _require(0 < manifest.false_alarm_budget < 0.5, "its false-alarm budget is out of range")
    _require(not sharing_a_file(manifest.checks), "two of its checks were stored in one file")
    for name in manifest.files:
        _require(name[:1] not in ("", ".") and not set(name) & set("/\\:\0"), "it lists a file outside its folder")
    for name, header in manifest.checks.items():
        _require(header.kind in ("task", header.repeats or name), "a check goes by another's name")
        _require(header.repeats in (None, *manifest.checks.keys() - {name}), "a check repeats one that is not there")
        fields.Noise.model_validate(header.noise)


def check_measurement(measurement: Measurement) -> None:
    """Raises ValueError, or KeyError or TypeError for what is missing."""
    header = measurement.header
    _require(all(isinstance(record, dict) for record in measurement.records), "a record is not an object")
    if header.complete and not header.interruption and header.kind in CHECKS:
        CHECKS[header.kind](measurement)


def _check_audit(measurement: Measurement) -> None:
    fields.AuditAbout.model_validate(measurement.header.about)
    for record in measurement.records:
        fields.Deviation.model_validate(record)


def _check_replay(measurement: Measurement) -> None:
    fields.ReplayGate.model_validate(measurement.header.gate)
    probes = [fields.Probe.model_validate(record) for record in measurement.records]
    _require_each_once([probe.id for probe in probes], measurement.header.protocol.items)
    for probe in probes:
        _require(_positions(measurement, probe.id) == len(probe.likeliest), "a probe and its logprobs differ in length")
        if any(f"{probe.id}/{part}" in measurement.arrays for part in TRACE_PARTS):
            _check_trace(measurement, probe.id)


def _check_trace(measurement: Measurement, probe: str) -> None:
    fields.TraceAbout.model_validate(measurement.header.about)
    trace = [measurement.arrays[f"{probe}/{part}"] for part in TRACE_PARTS]
    _require(all(part.ndim == 3 and len(part) == len(trace[0]) for part in trace), "a trace is misshapen")


def _check_golden(measurement: Measurement) -> None:
    fields.GoldenGate.model_validate(measurement.header.gate)
    protocol = measurement.header.protocol
    names = [f"{reply.id}@{reply.batch_size}" for reply in map(fields.GoldenRecord.model_validate, measurement.records)]
    _require_each_once(names, [f"{id}@{size}" for id in protocol.items for size in protocol.settings["batch_sizes"]])
    paths = ("decode", "prefill") if measurement.header.about.get("prefill", True) else ("decode",)
    for name in names:
        lengths = {_positions(measurement, f"{name}/{path}") for path in paths}
        _require(len(lengths) == 1, "a reply's two sets of logprobs differ in length")


def _check_speculation(measurement: Measurement) -> None:
    _require(0 <= measurement.header.gate["allowed_drop"] < 1, "its allowed drop is out of range")
    ids = [fields.Draft.model_validate(record).id for record in measurement.records]
    _require_each_once(ids, measurement.header.protocol.items)


def _check_task(measurement: Measurement) -> None:
    fields.TaskAbout.model_validate(measurement.header.about)
    gate = fields.TaskGate.model_validate(measurement.header.gate)
    if gate.model_fields_set & {"gated", "directions"}:
        _require(gate.gated[:1] == [gate.metric], "its gated metrics do not begin with its first")
        _require(all(gate.directions.get(key) is not None for key in gate.gated), "a gated metric has no direction")
    ids = [fields.Item.model_validate(record).id for record in measurement.records]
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


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
