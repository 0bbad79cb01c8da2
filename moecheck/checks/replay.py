"""replay: are the next-token distributions unchanged on fixed texts? This is the prefill path."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from moecheck.checks.probes import TOP_K, Probe, probe_batches, requests
from moecheck.checks.protocol import JudgeContext
from moecheck.compare import departure
from moecheck.compare.divergence import from_arrays, is_finite, kl_by_token, kl_statistics, to_arrays
from moecheck.compare.limits import LABELS, REFERENCE_SLACK, Limit, limit_for, limit_from_reference
from moecheck.compare.verdict import CheckResult, Finding, Table
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine, LayerTrace, Logprobs
from moecheck.engines.serving import scoring_obstacle
from moecheck.errors import Unsupported
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement, digest

GATED = ("median_kl", "mean_kl", "p99_kl", "max_kl")
AFTER_LOAD = "replay-after-load"
WORST_SHOWN, CONTEXT_TOKENS = 3, 8


class ReplayPlan:
    """After load, the first batch is scored again: some faults appear only once a server has had traffic."""

    def __init__(self, recipe: Recipe, engine: Engine, after_load: bool = False) -> None:
        if obstacle := scoring_obstacle(engine):
            raise Unsupported(obstacle)
        self._engine = engine
        self._batches = probe_batches(recipe, engine)[: 1 if after_load else None]
        items = {probe.id: digest(probe.tokens) for batch in self._batches for probe in batch}
        settings = {"tokenizer": engine.tokenizer.fingerprint, "probes": recipe.replay.probes, "top_k": TOP_K}
        ran = engine.ran()
        self.header = CheckHeader(
            kind="replay",
            protocol=CheckProtocol(settings=settings, items=items),
            gate={"max_mean_kl": recipe.replay.max_mean_kl},
            about={"layers": ran.get("moe_layers"), "experts": ran.get("experts")},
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


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    ids = probe_ids(measured)
    logprobs = _logprobs(measured, ids)
    result = CheckResult(name, "", {"tokens": len(logprobs), **_coverage(measured, ids)})
    if broken := int((~is_finite(logprobs)).sum()):
        result.summary = f"NaN or infinite logprobs at {broken} of {len(logprobs)} tokens"
        result.findings.append(Finding(f"{result.summary}.", "non-finite", _first_non_finite_layer(measured, ids)))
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
    noise: dict[str, Any] = kl_statistics(kl_by_token(_logprobs(first, ids), _logprobs(second, ids)))
    if (trace := layer_trace(first, ids)) and (other := layer_trace(second, ids)):
        noise["layers"] = departure.departures(trace, other).as_noise()
    return noise


def _compare(result: CheckResult, measured: Measurement, baseline: Measurement, context: JudgeContext) -> None:
    ids = probe_ids(measured)
    yardstick = context.reference or baseline
    theirs, ours = _logprobs(yardstick, ids), _logprobs(measured, ids)
    kl = kl_by_token(theirs, ours)
    statistics, limits = kl_statistics(kl), _limits(measured, baseline, context)
    agreement = float((theirs.top_ids[:, 0] == ours.top_ids[:, 0]).mean())
    ratio = float(np.exp(min(theirs.chosen.mean() - ours.chosen.mean(), 80)))
    result.metrics |= statistics | {"top_token_agreement": agreement, "perplexity_ratio": ratio}
    result.metrics["limits"] = {name: vars(limit) for name, limit in limits.items()}
    result.summary = (
        f"KL mean {statistics['mean_kl']:.2g}, p99 {statistics['p99_kl']:.2g}; same top token {agreement:.1%}; "
        f"perplexity x{ratio:.4g}; {len(kl)} tokens{'; against the reference' * bool(context.reference)}"
    )
    if over := [name for name, limit in limits.items() if statistics[name] > limit.value]:
        parts = [f"{LABELS[name]} {statistics[name]:.2g} is over {limits[name]}" for name in over]
        result.findings.append(Finding(f"The distributions changed: {'; '.join(parts)}."))
    if context.across_precisions and not limits:
        result.otherwise = "skipped"
        result.notes.append("Not gated across precisions: set replay.max_mean_kl in the recipe to give a budget.")
    elif not result.findings:
        result.notes.append("Limits: " + "; ".join(f"{LABELS[name]} {limit}" for name, limit in limits.items()) + ".")
    if not (context.across_precisions or context.reference):
        _locate(result, measured, baseline, context.dtype)
    worst = _worst_tokens(kl, measured, yardstick)
    result.metrics["worst_tokens"] = worst
    if statistics["max_kl"] > 1e-3:
        rows = [
            [w["probe"], repr(w["context"]), repr(w["baseline"]), repr(w["candidate"]), f"{w['kl']:.2g}"] for w in worst
        ]
        other = "reference" if context.reference else "baseline"
        result.tables.append(Table("Worst tokens", ["probe", "after", other, "candidate", "KL"], rows))


def _limits(measured: Measurement, baseline: Measurement, context: JudgeContext) -> dict[str, Limit]:
    noise = baseline.header.noise or None
    limits = {} if context.across_precisions else {name: limit_for(name, context.dtype, noise) for name in GATED}
    if context.reference:
        ids = probe_ids(measured)
        distances = kl_statistics(kl_by_token(_logprobs(context.reference, ids), _logprobs(baseline, ids)))
        least = {name: limit_for(name, "float32", None) for name in GATED}
        limits = {name: limit_from_reference(distances[name], REFERENCE_SLACK[name], least[name]) for name in GATED}
    budget = measured.header.gate.get("max_mean_kl")
    # Within one precision the budget can only tighten: it is an allowance for a format's loss, not for a kernel's.
    if budget and (not limits or budget < limits["mean_kl"].value):
        limits["mean_kl"] = Limit(budget, "the recipe's budget")
    return limits


def _locate(result: CheckResult, measured: Measurement, baseline: Measurement, dtype: str) -> None:
    theirs, ours = layer_trace(baseline, probe_ids(measured)), layer_trace(measured, probe_ids(measured))
    if theirs is None or ours is None:
        return
    found = departure.departures(theirs, ours)
    noise = baseline.header.noise.get("layers")
    is_over = noise is not None and departure.past_limit(found, noise, dtype).any()
    quiet = departure.departures(theirs, theirs).as_noise()
    first = departure.first_departure(found, noise or quiet, dtype, measured.header.about["layers"])
    if first and (result.findings or is_over):
        result.findings.insert(0, first)


def _worst_tokens(kl: np.ndarray, measured: Measurement, baseline: Measurement) -> list[dict[str, Any]]:
    places = [(record, position) for record in measured.records for position in range(len(record["likeliest"]))]
    theirs = {record["id"]: record["likeliest"] for record in baseline.records}
    worst = []
    for index in np.argsort(-kl, kind="stable")[:WORST_SHOWN]:
        record, position = places[index]
        context = "".join(record["tokens"][: position + 1][-CONTEXT_TOKENS:])
        tokens = {"baseline": theirs[record["id"]][position], "candidate": record["likeliest"][position]}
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
