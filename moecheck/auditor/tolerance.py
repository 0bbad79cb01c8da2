"""Which rows of one call are wrong.

A figure counts if it is over a floor, and also far beyond what simulated correct kernels give on the same rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.auditor.fitting import MATCH_SHARE, Fit
from moecheck.auditor.model import StoredLayer
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.protocol import Call, LayerSpec
from moecheck.auditor.rounding import Random, Rounding

TILE = 16  # columns
OUTLIER_MULTIPLE = 3  # a column counts as at most this many typical ones
SIMULATIONS = 32
# Past a clamp, rounding can flip one neuron, which is rare and large. A few wrong rows must stand out from this many.
MORE_SIMULATIONS, WORST_MULTIPLE = 512, 1.25
# A limit is this many means of the simulated errors, plus this many standard deviations. The first covers what the
# model of the rounding leaves out; the second, the tail of a row whose error comes from a few large values.
MEANS, DEVIATIONS = 2, 9
CLOSE_DEVIATIONS = 5  # a kernel that the model matches closely differs from it only where a tie rounds the other way
LONG_SUM_MARGIN = 1.5  # a long sum's error depends on how far it strays on the way, which is not simulated
TILE_FLOORS = 2  # a tile's floor, in rows' floors
GAIN_DEVIATIONS, MAX_ROWS_FOR_GAIN = 7, 16
FIRST_ROWS_SIMULATED, ROWS_SIMULATED = 8, 64
TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Floors:
    row: float  # the least relative error of a row that counts
    gain: float  # the least steady factor of one expert


# docs/audit.md has the reasons, and the errors of correct kernels beside them.
DTYPE_FLOORS = {
    torch.float32: Floors(1e-4, 5e-5),
    torch.float16: Floors(5e-3, 2.4e-3),
    torch.bfloat16: Floors(0.025, 6e-3),
}
ACTIVATION_FLOORS = {8: Floors(0.025, 0.012), 4: Floors(0.025, 0.03)}


def floors_for(spec: LayerSpec, stored: StoredLayer, dtype: torch.dtype, tolerance: float | None) -> Floors:
    floors = DTYPE_FLOORS[dtype]
    if spec.activations:
        floors = ACTIVATION_FLOORS[spec.activations.bits]
    elif dtype == torch.bfloat16 and spec.packed and stored.weight_format and stored.weight_format.has_wide_scale:
        floors = replace(floors, gain=0.012)  # three scales rounded to bf16 can move a whole expert by that much
    if tolerance is None:
        return floors
    return Floors(tolerance, max(tolerance / 2, floors.gain) if spec.activations else tolerance / 2)


class Metric:
    """Measures errors so that a few huge columns, as trained models have, neither hide the rest nor outvote them."""

    def __init__(self, squares: Tensor) -> None:
        shares = (squares / squares.sum(dim=1, keepdim=True)).nan_to_num(0, 0, 0).mean(dim=0).sqrt()
        self.column_weights = (OUTLIER_MULTIPLE * shares.median() / shares).nan_to_num(1, 1).clamp(1e-4, 1)

    def tile_squares(self, squares: Tensor) -> Tensor:
        """[..., H] -> [..., tiles]"""
        weighted = squares * self.column_weights.square()
        return F.pad(weighted, (0, -squares.shape[-1] % TILE)).unflatten(-1, (-1, TILE)).sum(dim=-1)

    def sizes(self, output: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        """What the errors of rows [T] and of their tiles [T, tiles] are relative to."""
        whole, parts = self.tile_squares(output.square()), self.tile_squares(squares)
        rows = torch.maximum(whole.sum(dim=1), parts.sum(dim=1))
        return rows.sqrt(), torch.maximum(whole, parts).clamp(min=rows[:, None] / whole.shape[1]).sqrt()

    def norm(self, rows: Tensor) -> Tensor:
        return (rows * self.column_weights).norm(dim=-1)

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        return (first * second * self.column_weights.square()).sum(dim=-1)

    def errors(self, difference: Tensor, size: Tensor) -> Tensor:
        return relative(self.norm(difference), size)

    def gains(self, output: Tensor, expected: Tensor) -> Tensor:
        """For each row, the factor that best maps the expected one to the output."""
        return self.dot(output, expected) / self.dot(expected, expected)


@dataclass(frozen=True)
class Rows:
    """Rows with what they should give. Many calls are drawn from them, so the oracle runs once for all."""

    call: Call
    expected: Tensor  # [T, H], fp32
    size: Tensor  # [T]
    tile_size: Tensor  # [T, tiles]
    is_judged: Tensor  # [T]: the oracle has one finite answer
    rounding: Rounding  # with the largest scales that a call of these rows can have
    may_be_biased: bool  # the kernel quantizes activations, and `expected` does not
    # From simulation, for the rows that have needed it. NaN for the others.
    row_limit: Tensor
    tile_limit: Tensor
    gain_noise: Tensor
    has_tail: Tensor  # [T]: its limits cover MORE_SIMULATIONS


@dataclass(frozen=True)
class Case:
    """One call to make."""

    rows: Rows
    picks: Tensor  # [T], into `rows`
    occasion: str = ""  # in words, if it is anything but ordinary
    padding: Call | None = None  # rows that follow the picked ones, and are not judged

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, positions: Tensor) -> "Case":
        return replace(self, picks=self.picks[positions])

    @cached_property
    def call(self) -> Call:
        return self.rows.call[self.picks]

    @property
    def expected(self) -> Tensor:
        return self.rows.expected[self.picks]

    @property
    def size(self) -> Tensor:
        return self.rows.size[self.picks]

    @property
    def lead_experts(self) -> Tensor:
        """[T], each row's most heavily weighted expert."""
        return self.call.topk_ids.gather(1, self.call.topk_weights.abs().argmax(dim=1, keepdim=True))[:, 0]

    @property
    def is_isolated(self) -> bool:
        """Whether each row weights one expert alone. Steered logits leave the others a trace."""
        weights = self.call.topk_weights.float().abs()
        return bool((weights.amax(dim=1) >= 0.999 * weights.sum(dim=1)).all())


@dataclass(frozen=True)
class Tolerance:
    oracle: Oracle
    fit: Fit
    floors: Floors
    metric: Metric
    random: Random

    @property
    def row_limit(self) -> float:
        """A row within this is right, and no simulation is needed."""
        return max(self.floors.row, MEANS * self.fit.noise)

    def rows(self, call: Call, is_clear: Tensor | None = None) -> Rows:
        """`is_clear` is false for rows whose routing is a near-tie."""
        expected, squares = self.oracle(call, self.fit.linear)
        size, tile_size = self.metric.sizes(expected, squares)
        is_judged = size.isfinite() if is_clear is None else size.isfinite() & is_clear
        rounding = self.fit.rounding.for_call(self.oracle, call)
        may_be_biased = rounding.activations is not None and not self.fit.is_modelled
        return Rows(call, expected, size, tile_size, is_judged, rounding, may_be_biased, *_unknown(size, tile_size))

    def with_own_scales(self, case: Case, output: Tensor, call_size: int) -> Case:
        """Under a scale for each tensor, the oracle runs anew on each call of the case.

        Its answer is taken where it matches. A kernel may split a call, and then only the size of its noise is known.
        """
        if self.fit.share_left is None or not self.fit.rounding.depends_on_call:
            return case
        rows, picks = case.rows, case.picks
        expected, matched = case.expected, 0
        for start in range(0, len(case), call_size):
            positions = torch.arange(start, start + call_size, device=picks.device) % len(case)
            if (modelled := self._modelled_call(case[positions], output[positions])) is not None:
                expected[start : start + call_size], matched = modelled[: len(case) - start], matched + call_size
        if not matched:
            return case
        size, tile_size = torch.maximum(case.size, self.metric.norm(expected)), rows.tile_size[picks]
        is_judged, may_be_biased = rows.is_judged[picks], matched < len(case)
        own = Rows(
            case.call, expected, size, tile_size, is_judged, rows.rounding, may_be_biased, *_unknown(size, tile_size)
        )
        return replace(case, rows=own, picks=torch.arange(len(case), device=picks.device))

    def _modelled_call(self, case: Case, output: Tensor) -> Tensor | None:
        picks, places = case.picks.unique(return_inverse=True)
        call = case.rows.call[picks]
        for every_slot in (True, False) if (call.topk_weights == 0).any() else (True,):
            modelled = self.oracle(call, self.fit.rounding.for_call(self.oracle, call, every_slot).modelled)[0][places]
            left, loss = (self.metric.errors(modelled - other, case.size).median() for other in (output, case.expected))
            if left < MATCH_SHARE * loss:
                return modelled
        return None

    def judge(self, case: Case, output: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's relative error, and whether it is wrong."""
        rows, picks, expected = case.rows, case.picks, case.expected
        errors, tile_errors = self._errors(rows, picks, output - expected)
        errors, tile_errors = errors.where(rows.is_judged[picks], 0), tile_errors.where(rows.is_judged[picks, None], 0)
        wrong = self._beyond_noise(rows, picks, errors, tile_errors)
        if rows.rounding.activations and 0 < len(failing := picks[wrong].unique()) < FIRST_ROWS_SIMULATED:
            self._measure_tail(rows, failing[~rows.has_tail[failing]])
            wrong = self._beyond_noise(rows, picks, errors, tile_errors)
        return errors, wrong if wrong.any() else self._steadily_scaled(case, output, expected)

    def _beyond_noise(self, rows: Rows, picks: Tensor, errors: Tensor, tile_errors: Tensor) -> Tensor:
        """[T]. Rows that are over the floors are simulated, until all have a limit or so many fail that it is clear."""
        row_is_over, tile_is_over = errors > self.row_limit, tile_errors > TILE_FLOORS * self.row_limit
        suspects, count = row_is_over | tile_is_over.any(dim=1), FIRST_ROWS_SIMULATED
        while True:
            wrong = row_is_over & (errors > rows.row_limit[picks])
            wrong |= (tile_is_over & (tile_errors > rows.tile_limit[picks])).any(dim=1)
            is_waiting = suspects & rows.row_limit[picks].isnan()
            if not is_waiting.any() or len(picks[wrong].unique()) >= FIRST_ROWS_SIMULATED:
                return wrong | is_waiting
            waiting = picks[is_waiting].unique()
            self.measure_noise(rows, waiting[self.random.picks(len(waiting), min(count, len(waiting)))])
            count = ROWS_SIMULATED

    def simulate(self, rows: Rows, picks: Tensor, times: int) -> Tensor:
        """[times, T, H]"""
        call = rows.call[picks.repeat(times)]
        return rows.rounding.simulate(self.oracle, call, self.random, self.fit.first_headroom).unflatten(0, (times, -1))

    def measure_noise(self, rows: Rows, picks: Tensor) -> None:
        simulated, expected = self.simulate(rows, picks, SIMULATIONS), rows.expected[picks]
        errors, tile_errors = self._errors(rows, picks, simulated - expected)
        rows.row_limit[picks], rows.tile_limit[picks] = self._limit(errors), self._limit(tile_errors)
        offsets = self.metric.gains(simulated, expected) - 1
        rows.gain_noise[picks] = offsets.square().mean(dim=0).sqrt().nan_to_num(torch.inf, torch.inf)

    def _measure_tail(self, rows: Rows, picks: Tensor) -> None:
        if not len(picks):
            return
        errors = self._errors(rows, picks, self.simulate(rows, picks, MORE_SIMULATIONS) - rows.expected[picks])
        for limits, simulated in zip((rows.row_limit, rows.tile_limit), errors, strict=True):
            limits[picks] = torch.maximum(limits[picks], WORST_MULTIPLE * simulated.amax(dim=0))
        rows.has_tail[picks] = True

    def typical_limit(self, case: Case) -> float:
        """The error at which a typical one of these rows fails."""
        if not (self.fit.rounding.activations or self.fit.rounding.sum_tile):
            return self.row_limit
        self.measure_noise(case.rows, case.picks)
        return max(self.row_limit, float(case.rows.row_limit[case.picks].median()))

    def _limit(self, simulated: Tensor) -> Tensor:
        deviations = CLOSE_DEVIATIONS if self.fit.is_close else DEVIATIONS
        limit = MEANS * simulated.mean(dim=0) + deviations * simulated.std(dim=0)
        if self.fit.rounding.sum_tile:
            limit *= LONG_SUM_MARGIN
        return limit.nan_to_num(torch.inf, torch.inf)  # where a correct kernel overflows, nothing is wrong

    def _errors(self, rows: Rows, picks: Tensor, difference: Tensor) -> tuple[Tensor, Tensor]:
        squares = self.metric.tile_squares(difference.square())
        return relative(squares.sum(dim=-1).sqrt(), rows.size[picks]), relative(squares.sqrt(), rows.tile_size[picks])

    def _steadily_scaled(self, case: Case, output: Tensor, expected: Tensor) -> Tensor:
        """[T]. Rounding has no direction, so a factor on a whole call shows while each row is within its limit."""
        rows, floor = case.rows, max(self.floors.row / 2, self.floors.gain)
        usable = rows.is_judged[case.picks] & (case.size > 0)
        positions = usable.nonzero()[:MAX_ROWS_FOR_GAIN, 0]
        picks = case.picks[positions].unique()
        if len(picks) < 2:
            return torch.zeros_like(usable)
        offsets = self.metric.gains(output[positions], expected[positions]) - 1
        offset = torch.maximum(offsets.median(), (-offsets).median())  # the nearer to zero of the two middle ones
        if not offset > floor:
            return torch.zeros_like(usable)
        if len(waiting := picks[rows.gain_noise[picks].isnan()]):
            self.measure_noise(rows, waiting)
        noise = rows.gain_noise[picks].square().mean().sqrt()
        # An unmodelled rounding may be biased, and a bias does not average out.
        averaged = min(len(picks), 4) if rows.may_be_biased else len(picks)
        return usable & (offset > GAIN_DEVIATIONS * noise / averaged**0.5)


def relative(error: Tensor, size: Tensor) -> Tensor:
    return (error / size.clamp(min=TINY)).nan_to_num(nan=torch.inf, posinf=torch.inf)


def _unknown(size: Tensor, tile_size: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    row_limit, tile_limit, gain_noise = (torch.full_like(like, torch.nan) for like in (size, tile_size, size))
    return row_limit, tile_limit, gain_noise, torch.zeros_like(size, dtype=torch.bool)
