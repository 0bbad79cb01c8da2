"""The audit of one layer's routed experts: fit the kernel's rounding, then make calls until one fails."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moecheck.auditor import calls
from moecheck.auditor.calls import CallMaker, as_routed, seeded_call
from moecheck.auditor.fitting import Fit, Sample, fit_rounding
from moecheck.auditor.limits import floors_for
from moecheck.auditor.model import StoredLayer
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.protocol import Call, EngineLayer, LayerSpec, RealCall, by_rank
from moecheck.auditor.report import AuditOptions
from moecheck.auditor.rounding import Random
from moecheck.auditor.systematic import Survey, survey_experts
from moecheck.auditor.tolerance import Case, Metric, Tolerance
from moecheck.auditor.trial import Bench, Caller, Earlier, Trial
from moecheck.causes import Cause

SAMPLE_ROWS = 32
MIN_REAL_ROWS = 16


@dataclass(frozen=True)
class Test:
    tokens: int
    make: Callable[[CallMaker], Case]
    is_ordinary: bool = False  # only its size sets it apart, so the block gets it too


def cheap_tests(
    layer: EngineLayer, stored: StoredLayer, options: AuditOptions, own_counts: Sequence[int]
) -> list[Test]:
    """For every layer. Decode's sizes come twice, since a stale buffer needs an earlier call of its size."""
    tests = [of_size(count) for count in (*calls.DECODE_COUNTS, 1, 1, *own_counts)]
    if not layer.real_calls():  # first, since a call of a few rows fits many causes
        tests.insert(0, of_size(SAMPLE_ROWS))
    if layer.spec.takes_logits and stored.router and stored.router.bias is not None:
        count = min(calls.NEAR_TIE_ROWS, options.max_tokens or calls.NEAR_TIE_ROWS)
        tests.insert(0, Test(count, partial(CallMaker.near_ties, count=count)))
    tests += [_of_peak(peak, 4) for peak in (calls.PAST_CLAMP, calls.PAST_FLOAT16)]
    if layer.spec.top_k > 1 and not (layer.spec.takes_logits or layer.spec.distinct_ids):
        tests.append(Test(calls.VARIANT_ROWS, CallMaker.named_twice))
    if layer.spec.padding:
        for count, padding in ((1, 7), (5, 3), (13, 19), (1, 1), (70, 10)):
            tests.append(Test(count + padding, partial(CallMaker.padded, count=count, padding=padding)))
    return tests


def costly_tests(counts: Sequence[int]) -> list[Test]:
    tests = [of_size(count) for count in counts if count not in calls.DECODE_COUNTS]
    tests += [Test(count, partial(CallMaker.crowded, count=count)) for count in calls.CROWDS]
    tests += [_of_peak(peak, calls.LARGE_CALL) for peak in (calls.PAST_CLAMP, calls.PAST_FLOAT16)]
    return tests


class ExpertsAudit:
    def __init__(
        self,
        layer: EngineLayer,
        stored: StoredLayer,
        caller: Caller,
        options: AuditOptions,
        likely: Fit | None,
        seeded_rows: int = calls.SEEDED_ROWS,
    ) -> None:
        spec, self._real = layer.spec, list(layer.real_calls())
        random = Random(options.seed * 1009 + spec.number, spec.device)
        parts = [real.call for real in self._real]
        if sum(int(_is_usable(part).sum()) for part in parts) < MIN_REAL_ROWS:
            parts.append(seeded_call(spec, stored, random)[:seeded_rows])
        call, is_clear = as_routed(Call.join(parts), stored)
        usable = (_is_usable(call) & is_clear).nonzero()[:, 0]
        sample = call[usable[random.picks(len(usable), SAMPLE_ROWS)]] if len(usable) else call[:SAMPLE_ROWS]
        sample = sample[: options.max_tokens]
        tolerance = calibrate(spec, stored, sample, lambda: caller.call(layer, sample)[0][0], options, likely, random)
        self.bench = Bench(layer, tolerance, caller, options.max_tokens)
        self.maker = CallMaker(spec, stored, tolerance, tolerance.rows(call, is_clear), random)

    def survey(self, enough_gain: float = 0.0) -> Survey:
        """Later calls may have the gain that it allows in all experts."""
        survey, tolerance = survey_experts(self.bench, self.maker, enough_gain), self.bench.tolerance
        self.bench.tolerance = replace(tolerance, fit=replace(tolerance.fit, common_gain=survey.common_gain))
        return survey

    def real_trials(self) -> Iterator[Trial]:
        start = 0
        for real in self._real:
            picks = torch.arange(start, start + len(real.call), device=self.maker.spec.device)
            start += len(real.call)
            self.bench.caller.coverage.real_rows += len(real.call)
            yield self._judge_real(Case(self.maker.pool, picks), real)

    def one_token_trial(self, isolated: Case, is_thorough: bool) -> Trial:
        """Each expert in a call of one token: decoding often has a path of its own.

        Unless it is thorough, K experts share each token, if a missing one would be far past a row's limit.
        """
        spec = self.maker.spec
        if is_thorough or spec.activations or spec.takes_logits:
            return self.bench.run_in_calls(isolated[torch.arange(spec.expert_count)], 1)
        return self.bench.run_in_calls(self.maker.covering(), 1)

    def run(self, test: Test) -> Trial:
        return self.bench.run(test.make(self.maker))

    def _judge_real(self, case: Case, real: RealCall) -> Trial:
        if real.output is None:
            return self.bench.judge(case, case.expected[None], (Cause.KERNEL_RAISES, f"it {real.error}"))
        output = by_rank(real.output).to(self.maker.spec.device, torch.float32)
        caller, earlier = self.bench.caller, self.bench.caller.last_real.get(len(case), ())
        caller.count(real.call, output)
        hidden_states = real.call.hidden_states
        caller.last_real[len(case)] = Earlier(hidden_states, output[0]), Earlier(hidden_states, case.expected)
        return replace(self.bench.judge(case, output, None), earlier=earlier)

    def may_be_clipped_rightly(self, trial: Trial) -> bool:
        """Static scales clip large inputs, and the oracle can follow that only if it has matched them."""
        tolerance, case = self.bench.tolerance, trial.case
        if self.maker.stored.input_peaks is None or not tolerance.fit.is_unknown:
            return False
        if case.occasion != calls.LARGE_INPUTS or trial.contract_violation:
            return False
        gains = tolerance.metric.gains(trial.output, case.expected)[trial.wrong]
        return bool(((gains < 1) & trial.output[trial.wrong].any(dim=1)).all())


def of_size(count: int) -> Test:
    return Test(count, lambda maker: maker.of_size(count), is_ordinary=True)


def _of_peak(peak: float, count: int) -> Test:
    return Test(count, lambda maker: maker.large(peak, count))


def _is_usable(call: Call) -> Tensor:
    return call.hidden_states.isfinite().all(dim=1) & call.hidden_states.any(dim=1)


def calibrate(
    spec: LayerSpec,
    stored: StoredLayer,
    call: Call,
    run: Callable[[], Tensor],
    options: AuditOptions,
    likely: Fit | None,
    random: Random,
) -> Tolerance:
    """`run` gives the kernel's output for the call."""
    oracle = Oracle.of(stored, spec.expert_count)
    exact, squares = oracle(call)
    metric = Metric(squares)
    size, _ = metric.sizes(exact, squares)
    sample = Sample(oracle, call, run(), exact, lambda difference: metric.errors(difference, size))
    fit = fit_rounding(spec, stored, sample, floors_for(spec, stored, spec.dtype, None).row, run, likely)
    floors = floors_for(spec, stored, fit.rounding.dtype, options.tolerance)
    return Tolerance(oracle, fit, floors, metric, random)
