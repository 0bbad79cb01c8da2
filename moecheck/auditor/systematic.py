"""Faults under the noise of a single row. Rounding has no direction; a fault lines up with an expert or a column.

Each test is of a median over many rows, with bounds from the rows' order alone, so no shape of noise is assumed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moecheck.auditor.calls import CallMaker
from moecheck.auditor.rounding import Rounding
from moecheck.auditor.tolerance import Case, Tolerance
from moecheck.auditor.trial import Bench, Trial

ROWS_EACH = (8, 64, 512, 4096)  # an expert gets the next number only while it is neither cleared nor found wrong
MAX_ROWS = 2**14  # in each of the last two rounds, which go to the most doubtful experts
MAX_CALL = 1024
# Standard errors of a median: to call an expert wrong, and to clear it.
WRONG_Z, CLEAR_Z = 6.0, 3.0
MIN_ROWS_TO_FAIL = 32
FLOOR_SHARE = 0.6  # of the smallest fault that is sure to show
MARGINS = (1.2, 1.65)  # they put a row's largest value midway between two steps of fp4, and of fp8
PAIRS_FOR_BIAS, BIAS_MULTIPLE = 256, 1.5


@dataclass(frozen=True)
class Survey:
    """Of a layer's experts, each alone."""

    first: Trial  # with every expert
    failure: Trial | None
    smallest_gain: float = 0.0  # that would have shown in any expert
    unreached: Sequence[int] = ()


def survey_experts(bench: Bench, maker: CallMaker) -> Survey:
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
        gains, common = _tests(tolerance, trial, len(experts), usual_gain)
        if (is_wrong := is_reached[experts] & (gains.is_wrong | common.is_wrong)).any():
            return Survey(first, replace(trial, wrong=is_wrong.repeat(rows_each), is_systematic=True))
        # A few wrong rows in the first round may be the tip of one expert's fault, which the second can name.
        if trial is not first and (failure or trial.failed):
            return Survey(first, failure or trial)
        resolution[experts] = gains.resolution
        has_wrong_rows = trial.wrong.view(rows_each, -1).any(dim=0)
        is_open = is_reached[experts] & (has_wrong_rows | ~(gains.is_clear & common.is_clear))
        by_doubt = torch.maximum(gains.doubt, common.doubt)[is_open].argsort(descending=True)
        experts = experts[is_open][by_doubt][: None if trial is first else MAX_ROWS // (8 * rows_each)]
        if not len(experts):
            break
    if not failure and len(wrong_columns(tolerance, first)):
        failure = replace(first, wrong=first.case.rows.is_judged, is_systematic=True)
    return Survey(first, failure, float((resolution * is_reached).max()), unreached)


def wrong_columns(tolerance: Tolerance, trial: Trial) -> Tensor:
    """Those that are off by a steady factor, against the others. Of a pair of twins, only one row counts."""
    rows = slice(0, len(trial.case) // 2)
    output, expected = trial.output[rows], trial.case.expected[rows]
    offsets = (output / (expected * tolerance.metric.gains(output, expected).nanmedian()) - 1).nan_to_num(0, 0, 0)
    return MedianTest(offsets, max(tolerance.floors.row, tolerance.row_limit / 2)).is_wrong.nonzero()[:, 0]


def twin_errors(tolerance: Tolerance, difference: Tensor, size: Tensor) -> Tensor:
    """[T / 2]: the error that a row and its twin have in common, negative where theirs are opposed."""
    first, second = (difference / size[:, None]).chunk(2)
    common = tolerance.metric.dot(first, second)
    return common.sign() * common.abs().sqrt()


class MedianTest:
    """For each column of `values` [n, m], whether its median is beyond the floor."""

    def __init__(self, values: Tensor, floor: Tensor | float) -> None:
        self._sorted, self._floor = values.nan_to_num(0).sort(dim=0).values, floor
        self._median = self._sorted[len(values) // 2]

    @property
    def is_wrong(self) -> Tensor:
        low, high = self._bounds(WRONG_Z)
        is_sure = (torch.maximum(low, -high) > self._floor / 2) & (len(self._sorted) >= MIN_ROWS_TO_FAIL)
        return is_sure & (self._median.abs() > self._floor)

    @property
    def is_clear(self) -> Tensor:
        low, high = self._bounds(CLEAR_Z)
        return (torch.maximum(-low, high) < self._floor / FLOOR_SHARE) & (self._median.abs() <= self._floor)

    @property
    def resolution(self) -> Tensor:
        """The smallest median that these values rule out."""
        low, high = self._bounds(CLEAR_Z)
        return torch.maximum(-low, high).clamp(min=self._floor / FLOOR_SHARE)

    @property
    def doubt(self) -> Tensor:
        return self._median.abs() / self._floor

    def _bounds(self, z: float) -> tuple[Tensor, Tensor]:
        count = len(self._sorted)
        rank = max(0, int((count - z * count**0.5) / 2))
        return self._sorted[rank], self._sorted[count - 1 - rank]


def _run(bench: Bench, maker: CallMaker, experts: Tensor, rows_each: int) -> Trial:
    case, size = maker.isolated(experts, rows_each), min(MAX_CALL, bench.max_tokens or MAX_CALL)
    return bench.run(case) if len(case) <= size else bench.run_in_calls(case, size)


def _is_clear_cut(trial: Trial, experts: int) -> bool:
    """More rows would not tell better which experts are at fault."""
    shares = trial.wrong.view(-1, experts).float().mean(dim=0)
    return bool(shares[shares > 0].min() > 0.75 or trial.errors.max() > 0.5)


def _tests(tolerance: Tolerance, trial: Trial, experts: int, usual_gain: float) -> tuple[MedianTest, MedianTest]:
    """Of each expert's gain, and of the error that its twins share, which any fault of weights or formula leaves."""
    figures, floor = _figures(tolerance, trial.case, trial.output, experts), tolerance.floors.gain
    # The first round fails no expert, and has too few rows to tell bias from noise.
    if not trial.case.rows.may_be_biased or len(figures[0]) == ROWS_EACH[0]:
        return MedianTest(figures[0], floor), MedianTest(figures[1], 2 * floor)
    bias = BIAS_MULTIPLE * _bias(tolerance, trial.case, experts, usual_gain)
    return MedianTest(figures[0], bias[0].clamp(min=floor)), MedianTest(figures[1], bias[1].clamp(min=2 * floor))


def _bias(tolerance: Tolerance, case: Case, experts: int, usual_gain: float) -> Tensor:
    """[2, experts]: what a rounding that the expected output lacks can do to both figures.

    It may flush values to zero. With a margin in its scales, it may also round each row's largest value the same way;
    that shows in every expert, so it is allowed as far as `usual_gain` bears it out.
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
        return flushed
    usual = replace(case.rows.rounding, scaling=None, peaks=None)
    worst = torch.stack([bias_of(usual, margin) for margin in MARGINS]).amax(dim=0)
    return torch.maximum(flushed, worst * (BIAS_MULTIPLE * abs(usual_gain) / worst[0].median()).clamp(max=1))


def _figures(tolerance: Tolerance, case: Case, output: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """[rows each, experts] and [rows each / 2, experts]"""
    gains = tolerance.metric.gains(output, case.expected) - 1
    return gains.view(-1, experts), twin_errors(tolerance, output - case.expected, case.size).view(-1, experts)
