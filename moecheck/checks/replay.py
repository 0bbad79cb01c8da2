"""replay: are the next-token distributions unchanged on fixed texts? This is the prefill path."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from moecheck.causes import Cause
from moecheck.checks.probes import TOP_K, Probe, probe_batches, requests
from moecheck.checks.protocol import JudgeContext
from moecheck.compare import departure
from moecheck.compare.divergence import distance, from_arrays, is_finite, kl_by_token, list_mass, to_arrays
from moecheck.compare.gating import Gate, Limits, with_mean
from moecheck.compare.limits import Limit
from moecheck.compare.verdict import CheckResult, Finding, Table
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine, LayerTrace, Logprobs, scoring_unsupported_reason
from moecheck.errors import Unsupported
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement, digest
from moecheck.store.validation import Size, Stored, logprob_positions, require, require_each_once

GATE = Gate(("median_kl", "mean_kl", "p99_kl", "max_kl", "top_changed"), TOP_K)
# Two kernels of one quality are not equally far from a reference on a few hundred tokens, least of all in the tail.
REFERENCE_SLACK = {"median_kl": 1.25, "mean_kl": 1.5, "p99_kl": 2, "max_kl": 3, "top_changed": 2, "chosen_shift": 1.5}
TRACE_PARTS = [part.name for part in fields(LayerTrace)]
AFTER_LOAD = "replay-after-load"
WORST_SHOWN, CONTEXT_TOKENS = 3, 8


class TraceAbout(Stored):
    layers: list[int]
    experts: PositiveInt


class ReplayGate(Stored):
    max_mean_kl: Size | None = None


class ProbeRecord(Stored):
    id: str
    tokens: list[str]
    likeliest: list[str] = Field(min_length=1)


class ReplayPlan:
    """After load, the first batch is scored again: some faults appear only once a server has had traffic."""

    def __init__(self, recipe: Recipe, engine: Engine, after_load: bool = False) -> None:
        if unsupported_reason := scoring_unsupported_reason(engine):
            raise Unsupported(unsupported_reason)
        self._engine = engine
        self._batches = probe_batches(recipe, engine)[: 1 if after_load else None]
        items = {probe.id: digest(probe.tokens) for batch in self._batches for probe in batch}
        settings = {"tokenizer": engine.tokenizer.fingerprint, "probes": recipe.replay.probes, "top_k": TOP_K}
        ran = engine.ran()
        self.header = CheckHeader(
            kind="replay",
            protocol=CheckProtocol(settings=settings, items=items),
            gate={"max_mean_kl": recipe.replay.max_mean_kl},
            about={"layers": ran.moe_layers or None, "experts": ran.experts or None},
            repeats="replay" if after_load else None,
        )

    def measure(self, into: Measurement) -> Iterator[None]:
        with progress("replay", sum(len(probe.tokens) for batch in self._batches for probe in batch)) as advance:
            for batch in self._batches:
                self._score(batch, into)
                advance(sum(len(probe.tokens) for probe in batch))
                into.header.complete = batch is self._batches[-1]
                yield

    def measure_noise(self, measured: Measurement) -> None:
        if self.header.repeats:
            return
        again = Measurement(self.header.model_copy())
        with self._engine.varied() as how:
            list(self.measure(again))
        measured.header.noise = {"how": how, **noise_between(measured, again)}

    def _score(self, batch: list[Probe], into: Measurement) -> None:
        decode = self._engine.tokenizer.decode
        for probe, scores in zip(batch, self._engine.score(requests(batch), TOP_K, trace=True), strict=True):
            likeliest = [decode([token]) for token in scores.logprobs.top_ids[:, 0].tolist()]
            into.records.append({"id": probe.id, "tokens": [decode([t]) for t in probe.tokens], "likeliest": likeliest})
            into.arrays |= to_arrays(probe.id, scores.logprobs)
            if scores.trace:
                into.arrays |= {f"{probe.id}/{name}": array for name, array in vars(scores.trace).items()}


def plan(name: str, recipe: Recipe, engine: Engine) -> ReplayPlan:
    return ReplayPlan(recipe, engine)


def validate(measurement: Measurement) -> None:
    ReplayGate.model_validate(measurement.header.gate)
    probes = [ProbeRecord.model_validate(record) for record in measurement.records]
    require_each_once([probe.id for probe in probes], measurement.header.protocol.items)
    for probe in probes:
        require(
            logprob_positions(measurement, probe.id) == len(probe.likeliest),
            "a probe and its logprobs differ in length",
        )
        if any(f"{probe.id}/{part}" in measurement.arrays for part in TRACE_PARTS):
            _validate_trace(measurement, probe.id)


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    ids = probe_ids(measured)
    logprobs = _logprobs(measured, ids)
    result = CheckResult(name, "", {"tokens": len(logprobs), **_coverage(measured, ids)})
    if broken := int((~is_finite(logprobs)).sum()):
        result.summary = f"NaN or infinite logprobs at {broken} of {len(logprobs)} tokens"
        result.findings.append(Finding(f"{result.summary}.", Cause.NON_FINITE, _first_non_finite_layer(measured, ids)))
        return result
    result.metrics["perplexity"] = _perplexity(logprobs)
    if context.baseline is None:
        result.summary = f"{len(logprobs)} tokens are finite, perplexity {result.metrics['perplexity']:.3g}"
        if not context.recording:
            result.summary, result.otherwise = f"no baseline to compare with; {result.summary}", "skipped"
    else:
        _compare(result, measured, context.baseline, context)
    if measured.header.repeats:
        result.notes.append("Here the baseline is this run's own replay, from before the tasks.")
    if (share := result.metrics.get("expert_coverage")) is not None:
        result.notes.append(f"The probes reached {share:.1%} of all (layer, expert) pairs.")
    return result


def noise_between(first: Measurement, second: Measurement) -> dict[str, Any]:
    ids = probe_ids(second)
    found = distance(_logprobs(first, ids), _logprobs(second, ids))
    noise: dict[str, Any] = {name: found[name] for name in GATE.statistics}
    if (trace := layer_trace(first, ids)) and (other := layer_trace(second, ids)):
        noise["layers"] = departure.departures(trace, other).as_noise()
    return noise


def _compare(result: CheckResult, measured: Measurement, baseline: Measurement, context: JudgeContext) -> None:
    ids = probe_ids(measured)
    yardstick = context.reference or baseline
    expected, candidate = _logprobs(yardstick, ids), _logprobs(measured, ids)
    found, limits = distance(expected, candidate), _limits(measured, baseline, context)
    agreement = float((expected.top_ids[:, 0] == candidate.top_ids[:, 0]).mean())
    ratio = float(np.exp(min(expected.chosen.mean() - candidate.chosen.mean(), 80)))
    result.metrics |= {name: found[name] for name in (*GATE.statistics, "chosen_shift")}
    result.metrics |= {"top_token_agreement": agreement, "perplexity_ratio": ratio, "list_mass": list_mass(expected)}
    result.metrics["limits"] = {name: vars(limit) for name, limit in limits.items()}
    result.summary = (
        f"top-{TOP_K} KL mean {found['mean_kl']:.2g} nats (limit {limits['mean_kl'].value:.2g}), "
        f"p99 {found['p99_kl']:.2g} nats; same top token {agreement:.1%}; "
        f"perplexity x{ratio:.4g}; {len(candidate)} tokens"
    )
    if context.reference:
        result.summary += "; against the reference"
    if excesses := GATE.excesses(found, limits):
        result.findings.append(Finding(f"The distributions changed: {'; '.join(excesses)}."))
    else:
        result.notes.append(f"Limits: {GATE.describe(limits)}.")
    if warning := GATE.blindness(result.metrics["list_mass"]):
        result.notes.append(warning)
    _judge_layers(result, measured, baseline, context)

    worst = _worst_tokens(kl_by_token(expected, candidate), measured, yardstick)
    result.metrics["worst_tokens"] = worst
    if found["max_kl"] > 1e-3:
        rows = [
            [w["probe"], repr(w["context"]), repr(w["baseline"]), repr(w["candidate"]), f"{w['kl']:.2g}"] for w in worst
        ]
        other = "reference" if context.reference else "baseline"
        columns = ["probe", "after", other, "candidate", f"top-{TOP_K} KL in nats"]
        result.tables.append(Table("Worst tokens", columns, rows))


def _limits(measured: Measurement, baseline: Measurement, context: JudgeContext) -> Limits:
    noise, budget = baseline.header.noise or None, measured.header.gate.get("max_mean_kl")
    if context.reference and context.reference_gap:
        ids = probe_ids(measured)
        found = distance(_logprobs(context.reference, ids), _logprobs(baseline, ids))
        limits = GATE.from_reference(found, REFERENCE_SLACK, GATE.within("float32", None), context.reference_gap)
    elif context.gap:
        return GATE.across(context.gap, noise, budget)
    else:
        limits = GATE.within(context.dtype, noise)
    # Here the budget can only tighten: it is an allowance for a format's loss, not for a kernel's.
    if budget and budget < limits["mean_kl"].value:
        return with_mean(limits, Limit(budget, "the recipe's budget"))
    return limits


def _judge_layers(result: CheckResult, measured: Measurement, baseline: Measurement, context: JudgeContext) -> None:
    before, after = (layer_trace(side, probe_ids(measured)) for side in (baseline, measured))
    if before is None or after is None:
        return
    gap = context.gap
    if context.reference or (gap and gap.weights):
        result.notes.append("The layers' outputs and routing are not compared, since every layer rounds differently.")
        return
    dtype = gap.arithmetic if gap else context.dtype
    limits = departure.LayerLimits(dtype, baseline.header.noise.get("layers"), across_precisions=gap is not None)
    layers = measured.header.about["layers"]
    if finding := departure.judge_layers(before, after, limits, layers, has_failed=bool(result.findings)):
        result.findings.insert(0, finding)


def _worst_tokens(kl: np.ndarray, measured: Measurement, baseline: Measurement) -> list[dict[str, Any]]:
    places = [(record, position) for record in measured.records for position in range(len(record["likeliest"]))]
    likeliest = {record["id"]: record["likeliest"] for record in baseline.records}
    worst = []
    for index in np.argsort(-kl, kind="stable")[:WORST_SHOWN]:
        record, position = places[index]
        context = "".join(record["tokens"][: position + 1][-CONTEXT_TOKENS:])
        tokens = {"baseline": likeliest[record["id"]][position], "candidate": record["likeliest"][position]}
        worst.append(
            {"probe": record["id"], "position": position, "context": context, **tokens, "kl": float(kl[index])}
        )
    return worst


def _coverage(measured: Measurement, ids: Sequence[str]) -> dict[str, float]:
    if (trace := layer_trace(measured, ids)) is None:
        return {}
    reached = [len(np.unique(layer)) for layer in trace.routing.transpose(1, 0, 2)]
    return {"expert_coverage": sum(reached) / (len(reached) * measured.header.about["experts"])}


def _first_non_finite_layer(measured: Measurement, ids: Sequence[str]) -> list[int]:
    trace = layer_trace(measured, ids)
    if trace is None:
        return []
    positions = np.flatnonzero(np.isnan(trace.sketch).any(axis=(0, 2)))[:1]
    return [measured.header.about["layers"][position] for position in positions]


def _perplexity(logprobs: Logprobs) -> float:
    return float(np.exp(min(-logprobs.chosen.mean(), 80)))


def probe_ids(measurement: Measurement) -> list[str]:
    return [record["id"] for record in measurement.records]


def _logprobs(measurement: Measurement, ids: Sequence[str]) -> Logprobs:
    return Logprobs.join([from_arrays(id, measurement.arrays) for id in ids])


def layer_trace(measurement: Measurement, ids: Sequence[str]) -> LayerTrace | None:
    if f"{ids[0]}/sketch" not in measurement.arrays:
        return None
    parts = ([measurement.arrays[f"{id}/{part.name}"] for id in ids] for part in fields(LayerTrace))
    return LayerTrace(*map(np.concatenate, parts))


def _validate_trace(measurement: Measurement, probe: str) -> None:
    TraceAbout.model_validate(measurement.header.about)
    trace = [measurement.arrays[f"{probe}/{part}"] for part in TRACE_PARTS]
    require(all(part.ndim == 3 and len(part) == len(trace[0]) for part in trace), "a trace is misshapen")
