"""Faults under the noise of a single row. Rounding has no direction; a fault lines up with an expert or a column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moecheck.auditor.calls import MAX_CALL, CallMaker
from moecheck.auditor.judge import MedianTest, expert_tests, wrong_columns
from moecheck.auditor.limits import BIAS_FACTOR
from moecheck.auditor.rounding import Rounding
from moecheck.auditor.tolerance import Bias, Case, Tolerance
from moecheck.auditor.trial import Bench, Trial

ROWS_EACH = (8, 64, 512, 4096)  # an expert gets the next number only while it is neither cleared nor found wrong
ROUND_FACTOR = 8  # from one of those numbers to the next
MAX_ROWS = 2**14  # in each of the last two rounds, which go to the most doubtful experts
MARGINS = (1.2, 1.65)  # they put a row's largest value midway between two steps of fp4, and of fp8
PAIRS_FOR_BIAS = 256


@dataclass(frozen=True)
class Survey:
    """Of a layer's experts, each alone."""

    first: Trial  # with every expert
    failure: Trial | None
    smallest_gain: float = 0.0  # that would have shown in any expert
    unreached: Sequence[int] = ()
    common_gain: float = 0.0  # that the tests have allowed


def survey_experts(bench: Bench, maker: CallMaker, enough_gain: float = 0.0) -> Survey:
    """An expert whose gain is surely within `enough_gain` gets no more rows, though a finer fault may remain."""
    tolerance, spec = bench.tolerance, bench.layer.spec
    experts = torch.arange(spec.expert_count, device=spec.device)
    first = trial = _run(bench, maker, experts, ROWS_EACH[0])
    if first.contract_violation or (first.failed and _is_clear_cut(first, len(experts))):
        return Survey(first, first)
    is_reached = first.case.rows.is_judged.view(-1, len(experts)).float().mean(dim=0) > 0.5
    unreached, failure = experts[~is_reached].tolist(), first if first.failed else None
    usual_gain = float(tolerance.metric.gains(first.output, first.case.expected).nanmedian()) - 1
    resolution = torch.zeros(len(experts), device=spec.device)
    for rows_each in ROWS_EACH:
        if rows_each > ROWS_EACH[0]:
            trial = _run(bench, maker, experts, rows_each)
        if trial.contract_violation:
            return Survey(first, failure or trial)
        tests, common_gain = _tests(tolerance, trial, len(experts), usual_gain)
        if (is_wrong := is_reached[experts] & torch.stack([test.is_wrong for test in tests]).any(dim=0)).any():
            if tests[0].is_wrong.any():  # so that the factor which is named is the expert's own
                trial = replace(trial, output=trial.output / (1 + common_gain))
            return Survey(first, replace(trial, wrong=is_wrong.repeat(rows_each), is_systematic=True))
        # A few wrong rows in the first round may be the tip of one expert's fault, which the second can name.
        if trial is not first and (failure or trial.failed):
            return Survey(first, failure or trial)
        resolution[experts] = tests[0].resolution
        has_wrong_rows = trial.wrong.view(rows_each, -1).any(dim=0)
        is_clear = torch.stack([test.is_clear for test in tests]).all(dim=0)
        is_clear |= tests[0].resolution < enough_gain
        is_open = is_reached[experts] & (has_wrong_rows | ~is_clear)
        doubt = torch.stack([test.doubt for test in tests]).amax(dim=0)
        experts = experts[is_open][doubt[is_open].argsort(descending=True)]
        if trial is not first:
            experts = experts[: MAX_ROWS // (ROUND_FACTOR * rows_each)]
        if not len(experts):
            break
    if not failure and len(steadily_wrong_columns(tolerance, first)):
        failure = replace(first, wrong=first.case.rows.is_judged, is_systematic=True)
    return Survey(first, failure, float((resolution * is_reached).max()), unreached, common_gain)


def steadily_wrong_columns(tolerance: Tolerance, trial: Trial) -> Tensor:
    """Of a pair of twins, only one row counts."""
    half = len(trial.case) // 2
    return wrong_columns(tolerance, trial.output[:half], trial.case.first(half).expected)


def twin_errors(tolerance: Tolerance, difference: Tensor, size: Tensor) -> Tensor:
    """[T / 2]: the error that a row and its twin have in common, negative where theirs are opposed."""
    first, second = (difference / size[:, None]).chunk(2)
    common = tolerance.metric.dot(first, second)
    return common.sign() * common.abs().sqrt()


def _run(bench: Bench, maker: CallMaker, experts: Tensor, rows_each: int) -> Trial:
    case, size = maker.isolated(experts, rows_each), min(MAX_CALL, bench.max_tokens or MAX_CALL)
    return bench.run(case) if len(case) <= size else bench.run_in_calls(case, size)


def _is_clear_cut(trial: Trial, experts: int) -> bool:
    """More rows would not tell better which experts are at fault."""
    shares = trial.wrong.view(-1, experts).float().mean(dim=0)
    return bool(shares[shares > 0].min() > 0.75 or trial.errors.max() > 0.5)


def _tests(tolerance: Tolerance, trial: Trial, experts: int, usual_gain: float) -> tuple[list[MedianTest], float]:
    gains, twins = _figures(tolerance, trial.case, trial.output, experts)
    bias = Bias(*gains.new_zeros(3, experts))
    # The first round fails no expert, and has too few rows to tell bias from noise.
    if trial.case.rows.may_be_biased and len(gains) > ROWS_EACH[0]:
        bias = _bias(tolerance, trial.case, experts, usual_gain)
    return expert_tests(gains, twins, tolerance.floors.gain, bias), bias.common_gain


def _bias(tolerance: Tolerance, case: Case, experts: int, usual_gain: float) -> Bias:
    """A rounding that the expected output lacks may flush values to zero.

    With a margin in its scales, it may also round each row's largest value the same way. That shows in every expert,
    so it is allowed as far as `usual_gain` bears it out.
    """
    half = len(case) // 2
    rows = torch.arange(min(half, PAIRS_FOR_BIAS * experts), device=case.picks.device)
    case = case[torch.cat([rows, rows + half])]

    def bias_of(rounding: Rounding, margin: float = 1.0) -> Tensor:
        output, _ = tolerance.oracle(case.call, partial(rounding.modelled, headroom=margin))
        medians = [part.nanmedian(dim=0).values for part in _figures(tolerance, case, output, experts)]
        return torch.stack(medians).abs().nan_to_num(0)

    flushed = bias_of(case.rows.rounding)
    if not tolerance.fit.is_unknown or abs(usual_gain) < tolerance.floors.gain / 3:
        return Bias(flushed[0], flushed[1], own_gain=flushed[0])
    usual = replace(case.rows.rounding, scaling=None, peaks=None)
    worst = torch.stack([bias_of(usual, margin) for margin in MARGINS]).amax(dim=0)
    worst *= (BIAS_FACTOR * abs(usual_gain) / worst[0].median()).clamp(max=1)
    gain, twin_error = torch.maximum(flushed, worst)
    own_gain = torch.maximum(flushed[0], (worst[0] - worst[0].median()).abs())
    return Bias(gain, twin_error, own_gain, common_gain=usual_gain)


def _figures(tolerance: Tolerance, case: Case, output: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """[rows each, experts] and [rows each / 2, experts]"""
    gains = tolerance.metric.gains(output, case.expected) - 1
    return gains.view(-1, experts), twin_errors(tolerance, output - case.expected, case.size).view(-1, experts)
