"""What each row should give, how its error is measured, and how far correct kernels stray on it."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.auditor import limits
from moecheck.auditor.fitting import MATCH_SHARE, Fit
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.protocol import Call
from moecheck.auditor.rounding import Random, Rounding, Spread

TINY = torch.finfo(torch.float32).tiny
RIDGE = 1e-12


class Metric:
    """Measures errors so that a few huge columns, as trained models have, neither hide the rest nor outvote them."""

    def __init__(self, squares: Tensor) -> None:
        shares = (squares / squares.sum(dim=1, keepdim=True)).nan_to_num(0, 0, 0).mean(dim=0).sqrt()
        self.column_weights = (limits.OUTLIER_FACTOR * shares.median() / shares).nan_to_num(1, 1).clamp(1e-4, 1)

    def tile_squares(self, squares: Tensor) -> Tensor:
        """[..., H] -> [..., tiles]"""
        weighted = squares * self.column_weights.square()
        padded = F.pad(weighted, (0, -squares.shape[-1] % limits.TILE_COLUMNS))
        return padded.unflatten(-1, (-1, limits.TILE_COLUMNS)).sum(dim=-1)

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

    def term_offsets(self, terms: Tensor, difference: Tensor) -> tuple[Tensor, Tensor]:
        """[T, 2] twice: the multiples of `terms` [T, H, 2] that best give the difference, and each term's share."""
        weighted = terms * self.column_weights[:, None]
        finite = (difference * self.column_weights).nan_to_num(1e15, 1e15, 1e15)
        offsets = least_squares(weighted.mT, finite).float()
        return offsets, weighted.norm(dim=1) / weighted.sum(dim=2).norm(dim=1, keepdim=True)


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
    has_tail: Tensor  # [T]: its limits cover TAIL_SIMULATIONS
    shared: Tensor | None = None  # [T, H]: the shared expert's part of `expected`, in a block that has one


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

    def first(self, count: int) -> "Case":
        return replace(self, picks=self.picks[:count])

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
    def is_usable(self) -> Tensor:
        return self.rows.is_judged[self.picks] & (self.size > 0)

    @property
    def terms(self) -> Tensor:
        """[T, H, 2]: the routed experts' part of the expected output, and the shared expert's."""
        expected = self.expected
        shared = torch.zeros_like(expected) if self.rows.shared is None else self.rows.shared[self.picks]
        return torch.stack([expected - shared, shared], dim=2)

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
class Bias:
    """What a rounding that the expected output lacks can do to each expert's medians. The tensors are [experts]."""

    gain: Tensor
    twin_error: Tensor
    own_gain: Tensor  # beside `common_gain`
    common_gain: float = 0.0  # that it gives all experts


@dataclass(frozen=True)
class Tolerance:
    oracle: Oracle
    fit: Fit
    floors: limits.Floors
    metric: Metric
    random: Random

    @property
    def row_limit(self) -> float:
        """A row within this is right, and no simulation is needed."""
        return max(self.floors.row, limits.NOISE_MEAN_FACTOR * self.fit.noise)

    @property
    def has_rare_errors(self) -> bool:
        return self.fit.rounding.activations is not None

    @property
    def is_close(self) -> bool:
        return self.fit.is_close

    def rows(self, call: Call, is_clear: Tensor | None = None) -> Rows:
        """`is_clear` is false for rows whose routing is a near-tie."""
        return self._rows(call, *self.oracle(call, self.fit.linear), is_clear)

    def _rows(self, call: Call, expected: Tensor, squares: Tensor, is_clear: Tensor | None) -> Rows:
        size, tile_size = self.metric.sizes(expected, squares)
        is_judged = size.isfinite() if is_clear is None else size.isfinite() & is_clear
        rounding = self.fit.rounding.for_call(self.oracle, call)
        may_be_biased = rounding.activations is not None and not self.fit.is_modelled
        return Rows(
            call, expected, size, tile_size, is_judged, rounding, may_be_biased, *unknown_limits(size, tile_size)
        )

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
            case.call,
            expected,
            size,
            tile_size,
            is_judged,
            rows.rounding,
            may_be_biased,
            *unknown_limits(size, tile_size),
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

    def errors(self, case: Case, output: Tensor) -> tuple[Tensor, Tensor]:
        """Of rows [T] and of their tiles [T, tiles]. Zero where the oracle has no answer."""
        errors, tile_errors = self._errors(case.rows, case.picks, output - case.expected)
        is_judged = case.rows.is_judged[case.picks]
        return errors.where(is_judged, 0), tile_errors.where(is_judged[:, None], 0)

    def simulate(self, rows: Rows, picks: Tensor, times: int, spread: Spread) -> Tensor:
        """[times, T, H]"""
        call = rows.call[picks.repeat(times)]
        return rows.rounding.simulate(self.oracle, call, self.random, spread).unflatten(0, (times, -1))

    def measure_noise(self, rows: Rows, picks: Tensor) -> None:
        simulated = self.simulate(rows, picks, limits.SIMULATIONS, Spread(self.fit.first_headroom))
        expected = rows.expected[picks]
        errors, tile_errors = self._errors(rows, picks, simulated - expected)
        rows.row_limit[picks], rows.tile_limit[picks] = self._limit(errors), self._limit(tile_errors)
        offsets = self.metric.gains(simulated, expected) - 1
        rows.gain_noise[picks] = offsets.square().mean(dim=0).sqrt().nan_to_num(torch.inf, torch.inf)

    def measure_tail(self, rows: Rows, picks: Tensor) -> None:
        if not len(picks := picks[~rows.has_tail[picks]]):
            return
        simulated = self.simulate(rows, picks, limits.TAIL_SIMULATIONS, self._tail_spread)
        errors = self._errors(rows, picks, simulated - rows.expected[picks])
        for known, of_simulated in zip((rows.row_limit, rows.tile_limit), errors, strict=True):
            known[picks] = torch.maximum(known[picks], limits.TAIL_FACTOR * of_simulated.amax(dim=0))
        rows.has_tail[picks] = True

    def gain_noise(self, rows: Rows, picks: Tensor) -> Tensor:
        """How far rounding moves the gain of one of these rows, as a root mean square."""
        if len(waiting := picks[rows.gain_noise[picks].isnan()]):
            self.measure_noise(rows, waiting)
        return rows.gain_noise[picks].square().mean().sqrt()

    def typical_limit(self, case: Case) -> float:
        """The error at which a typical one of these rows fails."""
        self.measure_noise(case.rows, case.picks)
        return max(self.row_limit, float(case.rows.row_limit[case.picks].median()))

    @property
    def _tail_spread(self) -> Spread:
        """A row's rare error comes at some scales only. Where the kernel's are not known, the search is wider."""
        activations = self.fit.rounding.activations
        if not (activations and activations.name == "fp8" and self.fit.is_unknown):
            return Spread(self.fit.first_headroom)
        has_clamp = self.oracle.activation.saturates
        return Spread(limits.OCTAVE, limits.CLAMP_ERROR_FACTOR if has_clamp else 1.0)

    def _limit(self, simulated: Tensor) -> Tensor:
        return limits.noise_limit(simulated, self.is_close, has_long_sums=self.fit.rounding.sum_tile is not None)

    def _errors(self, rows: Rows, picks: Tensor, difference: Tensor) -> tuple[Tensor, Tensor]:
        squares = self.metric.tile_squares(difference.square())
        return relative(squares.sum(dim=-1).sqrt(), rows.size[picks]), relative(squares.sqrt(), rows.tile_size[picks])


def least_squares(basis: Tensor, rows: Tensor) -> Tensor:
    """[T, k] in fp64: the multiples of `basis` [T, k, H] that best give `rows` [T, H]. A zero vector gets none.

    By the normal equations, since on a GPU torch's `pinv` takes the rows one by one.
    """
    basis, rows = basis.double(), rows.double()
    lengths = basis.norm(dim=2, keepdim=True).clamp(min=TINY)
    units = basis / lengths
    gram = units @ units.mT + RIDGE * torch.eye(basis.shape[1], device=basis.device)
    return (torch.linalg.solve_ex(gram, units @ rows[:, :, None]).result / lengths)[:, :, 0]


def relative(error: Tensor, size: Tensor) -> Tensor:
    return (error / size.clamp(min=TINY)).nan_to_num(nan=torch.inf, posinf=torch.inf)


def unknown_limits(size: Tensor, tile_size: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    row_limit, tile_limit, gain_noise = (torch.full_like(like, torch.nan) for like in (size, tile_size, size))
    return row_limit, tile_limit, gain_noise, torch.zeros_like(size, dtype=torch.bool)
