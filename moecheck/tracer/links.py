"""What lies between two taps: the last block's scale, sum and reduction, and then norms, attention and dense layers.

The error at the second tap is fitted with multiples of the stream and of each term that was added to it. A factor on a
term shows in that term's multiple, and a term that is garbage as a negative one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from moecheck.auditor.report import Source
from moecheck.auditor.tolerance import Metric
from moecheck.causes import Cause
from moecheck.tracer import judge
from moecheck.tracer.judge import Judged
from moecheck.tracer.places import Places
from moecheck.tracer.protocol import Link

ROWS_AT_ONCE = 2048
RIDGE = 1e-9  # a term may be zero
# A column with less does not show the stream, since fp16 underflows. Trained models hide their huge ones near it.
MIN_NORM_WEIGHT = 3e-5
MAX_LEFT_BY_FACTOR = 0.75  # of the error. A factor on a block also changes what attention makes of its output
MAX_SPREAD_OF_FACTOR = 1 / 6  # from row to row, of its distance from 1
MAX_LEFT_BY_COLUMNS = MAX_LEFT_BY_SIZE = 0.5
MIN_ROWS_FOR_COLUMNS, ROWS_FOR_COLUMNS = 8, 512
MIN_SHARE_TO_BLAME = 0.3  # of the largest offset, and for a term of the block also of the error
MAX_FACTOR_OF_ZERO = 0.03
TRIMMED_SHARE = 0.05  # at each end
MIN_STREAM_SHARE, MAX_STREAM_SHARE = 0.01, 100.0
SOURCES: dict[str, Source] = {"routed": "block", "shared": "block", "attention": "attention", "mlp": "dense"}
OUTPUTS = {
    "routed": "the routed experts' output, once the kernel has returned it",
    "shared": "the shared expert's output, as it is added",
    "attention": "its output",
    "mlp": "the MLP's output",
}


@dataclass(frozen=True)
class TermFit:
    errors: Tensor  # [M]
    stream_share: Tensor  # [M]: the multiple of the reference's stream in the normed row
    offsets: Tensor  # [M, terms]: each one's factor, less 1
    shares: Tensor  # [M, terms]: how far a factor of 2 would turn the row
    left: Tensor  # [M]: the error that no multiple explains


@dataclass(frozen=True)
class Blame:
    site: int | None  # None: the link's own
    source: Source
    cause: Cause
    detail: str = ""
    factor: float | None = None


@dataclass(frozen=True)
class UnprovenFactor:
    """One that is lost in its own link's noise. It still changes the stream's size, which the next link may show."""

    blame: Blame
    next_offset: float  # that it would give all terms of the next link

    def explains(self, common_offset: float) -> bool:
        return abs(common_offset - self.next_offset) < MAX_LEFT_BY_SIZE * abs(common_offset)


class LinkTrace:
    """All tensors that it takes or gives by place are on the CPU, but for rows."""

    def __init__(self, link: Link, observed: Tensor, dtype: torch.dtype) -> None:
        self._link, self._observed, self._dtype = link, observed, dtype
        self._metric = Metric(link.normed[:: max(1, len(observed) // ROWS_AT_ONCE)].square())
        weight = link.norm_weight
        self._is_visible = weight.abs() > MIN_NORM_WEIGHT
        unit = (link.normed / weight).where(self._is_visible, 0)
        self._scale = (link.stream * self._is_visible).norm(dim=1, keepdim=True) / unit.norm(dim=1, keepdim=True)
        self._fit = self._fitted(observed)
        self._usual_share = 1.0  # of the stream, as rounding leaves it. A kernel that truncates shrinks the stream
        self.smallest_factor_on_attention: float | None = None  # that `judge` would have seen

    def judge(self, simulate: Callable[[], Tensor], places: Places) -> Judged:
        fit, correct = self._fit, self._fitted(simulate())
        is_judged, inherited, population = places.is_judged, places.inherited, places.population
        self._usual_share = _trimmed_mean(correct.stream_share[is_judged])
        earlier = inherited + judge.carried_errors(places.carried, fit.shares)

        def limits_by(noise: Tensor) -> Tensor:
            return judge.link_limits(noise, earlier, is_judged, population)

        def past(limits: Tensor) -> Tensor:
            return judge.past_limits(fit.errors, limits, is_judged & (fit.errors > limits), population)

        limits = limits_by(correct.errors)
        for _ in range(judge.MORE_SIMULATIONS):
            if not judge.needs_more_simulations(past(limits) & fit.errors.isfinite(), is_judged):
                break
            limits = torch.maximum(limits, limits_by(self._errors(simulate())))
        wrong = past(limits)
        strays = is_judged & (fit.errors > limits) & ~wrong & ~population.is_first
        wrong |= strays & judge.wrong_positions(places.strays | strays, is_judged, places.positions)
        places.strays |= strays

        for index, term in enumerate(self._link.terms):
            bias = float(correct.offsets[is_judged, index].median())
            floors = judge.term_floors(fit.shares[:, index], correct.errors, inherited, bias, self._dtype)
            wrong |= judge.steadily_off(fit.offsets[:, index], floors, is_judged, population)
            if term.part == "attention":
                self.smallest_factor_on_attention = judge.smallest_factor(floors, is_judged)
        floors = judge.median_error_floors(correct.errors, inherited)
        wrong |= judge.steadily_off(fit.errors / floors, torch.ones_like(floors), is_judged, population)
        return Judged(fit.errors, limits, is_judged, wrong)

    def unexplained_by(self, blame: Blame) -> Tensor:
        """[M]: of each row's error."""
        is_factor = blame.factor is not None and blame.site is not None
        return (self._fit.left if is_factor else self._fit.errors).nan_to_num(0, 0)

    def common_offset(self, wrong: Tensor) -> float | None:
        """If all terms are off by one factor, that less 1. It is the same as a stream of another size."""
        fit, rows = self._fit, wrong & self._fit.errors.isfinite()
        if not rows.any() or not self._is_explained(rows):
            return None
        common, is_alike = _common(fit.offsets[rows].median(dim=0).values, fit.shares[rows].median(dim=0).values)
        return float(common) if is_alike else None

    def size_offsets(self, carried: Tensor) -> Tensor:
        """[M]: as `common_offset`, for each row whose size the last link's rounding has hidden. 0 for the others.

        If that size were not mended, its error would grow from layer to layer.
        """
        fit = self._fit
        common, is_alike = _common(fit.offsets, fit.shares)
        is_explained = is_alike & (fit.left < MAX_LEFT_BY_SIZE * fit.errors)
        return common.where(is_explained & (common.abs() < judge.MAX_CARRIED_SIZE * carried), 0)

    def unmended_errors(self, size_offsets: Tensor) -> Tensor:
        return self._fit.errors.where(size_offsets == 0, self._fit.left)

    def likeliest_factor(self, is_judged: Tensor) -> UnprovenFactor:
        """Of a link that passed."""
        fit = self._fit
        offsets, shares = (part[is_judged].median(dim=0).values for part in (fit.offsets, fit.shares))
        index = int((offsets * shares).abs().argmax())
        term, offset = list(self._link.terms)[index], float(offsets[index])
        stream = self._link.stream
        along_stream = (self._link.terms[term] * stream).sum(dim=1) / stream.square().sum(dim=1)
        blame = Blame(term.site, SOURCES[term.part], Cause.SCALED, OUTPUTS[term.part], 1 + offset)
        return UnprovenFactor(blame, -offset * float(along_stream.cpu()[is_judged].median()))

    def blame(self, wrong: Tensor) -> Blame:
        terms, fit = list(self._link.terms), self._fit
        rows = wrong & fit.errors.isfinite()
        if rows.sum() < wrong.sum() / 2:
            return replace(self._unexplained(), cause=Cause.NON_FINITE)
        if of_norm := self._blame_norm(rows):
            return of_norm
        turns = (fit.offsets[rows] * fit.shares[rows]).median(dim=0).values.abs()
        term, offsets = terms[int(turns.argmax())], fit.offsets[rows, turns.argmax()]
        offset = float(offsets.median())
        if (offsets - offset).abs().median() < MAX_SPREAD_OF_FACTOR * abs(offset) and self._is_explained(rows):
            factor = 1 + offset if abs(1 + offset) > MAX_FACTOR_OF_ZERO else 0.0
            return Blame(term.site, SOURCES[term.part], Cause.SCALED, OUTPUTS[term.part], factor)
        if fit.stream_share[rows].abs().median() < MIN_SHARE_TO_BLAME:  # garbage has drowned all terms
            return self._unexplained()
        # A term that is garbage takes those after it along. A block's own tap was right, so it needs more evidence.
        medians = fit.offsets[rows].median(dim=0).values
        is_off = (fit.offsets[rows] - medians).abs().median(dim=0).values < medians.abs()
        is_off &= medians.abs() >= MIN_SHARE_TO_BLAME * (medians.abs() * is_off).max()
        error = (fit.errors[rows] / fit.stream_share[rows].abs()).median()
        for term, turn in compress(zip(terms, turns, strict=True), is_off):
            if SOURCES[term.part] != "block":
                return Blame(term.site, SOURCES[term.part], Cause.UNEXPLAINED)
            if turn >= MIN_SHARE_TO_BLAME * error:
                return Blame(term.site, "block", Cause.UNEXPLAINED, OUTPUTS[term.part])
        return self._unexplained()

    def servers_stream(self, wrong: Tensor, size_offsets: Tensor) -> Tensor:
        """Where the tap says that it was. A norm hides its size, which most right rows have from the simulation."""
        share = self._fit.stream_share * (1 + size_offsets)
        is_fitted = (wrong | (size_offsets != 0)) & (share > MIN_STREAM_SHARE) & (share < MAX_STREAM_SHARE)
        share = share.where(is_fitted, self._usual_share)
        unit = (self._observed / self._link.norm_weight).where(self._is_visible, 0)
        size = (self._link.stream * self._is_visible).norm(dim=1) / share.to(unit.device)
        stream = unit * (size / unit.norm(dim=1))[:, None]
        return stream.where(self._is_visible & stream.isfinite().all(dim=1, keepdim=True), self._link.stream)

    def _is_explained(self, rows: Tensor) -> bool:
        """By multiples of the terms, with the stream still there."""
        fit = self._fit
        left = fit.left[rows] / torch.minimum(fit.errors[rows], fit.stream_share[rows].abs())
        return bool(left.median() < MAX_LEFT_BY_FACTOR)

    def _unexplained(self) -> Blame:
        """Where no term stands out, attention is the one with a state."""
        terms = list(self._link.terms)
        attention = [term for term in terms if term.part == "attention"]
        if not attention:
            return Blame(terms[0].site, SOURCES[terms[0].part], Cause.UNEXPLAINED, "after its own tap, or a norm")
        detail = "or in a dense layer before it" if len(attention) > 1 else ""
        return Blame(attention[-1].site, "attention", Cause.UNEXPLAINED, detail)

    def _blame_norm(self, wrong: Tensor) -> Blame | None:
        """Only the last norm can give each column a factor of its own."""
        places = wrong.nonzero()[:, 0]
        if len(places) < MIN_ROWS_FOR_COLUMNS:
            return None
        places = places[:: max(1, len(places) // ROWS_FOR_COLUMNS)]
        observed, expected = self._observed[places], self._link.normed[places]
        gains = (observed * expected).sum(dim=0) / expected.square().sum(dim=0)
        factors = (observed / expected).nanmedian(dim=0).values.nan_to_num(1)
        sizes = torch.minimum(self._metric.norm(observed - expected), self._metric.norm(observed) / 2)
        left = self._metric.norm(observed - factors * expected) / sizes
        if not left.median() < MAX_LEFT_BY_COLUMNS:
            return None
        factor = float(gains.nanmedian())
        if (factors - factor).abs().quantile(0.95) < 2 * MAX_SPREAD_OF_FACTOR * abs(factor - 1):
            return Blame(None, "norm", Cause.SCALED, "", factor)
        return Blame(None, "norm", Cause.WEIGHTS_DIFFER, "each column is off by a factor of its own")

    def _errors(self, observed: Tensor) -> Tensor:
        normed = self._link.normed
        return self._metric.errors(observed - normed, self._metric.norm(normed)).cpu()

    def _fitted(self, observed: Tensor) -> TermFit:
        starts = range(0, len(observed), ROWS_AT_ONCE)
        parts = [self._fit_rows(observed, slice(start, start + ROWS_AT_ONCE)) for start in starts]
        return TermFit(self._errors(observed), *(torch.cat(each).float().cpu() for each in zip(*parts, strict=True)))

    def _fit_rows(self, observed: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        link, weights = self._link, self._metric.column_weights
        expected = link.normed[rows] * weights
        size = expected.norm(dim=1, keepdim=True).clamp(min=1e-30)
        as_normed = link.norm_weight * weights / (self._scale[rows] * size)
        basis = torch.stack([expected / size, *(term[rows] * as_normed for term in link.terms.values())], dim=1)
        basis = basis.nan_to_num(0, 0, 0).double()  # [n, 1 + terms, H]
        difference = ((observed[rows] * weights - expected) / size).nan_to_num(0, 0, 0).double()
        gram = basis @ basis.mT
        ridge = RIDGE * torch.eye(gram.shape[1], device=gram.device)
        multiples = torch.linalg.solve_ex(gram + ridge, basis @ difference[:, :, None]).result[:, :, 0]
        left = (difference - (multiples[:, None] @ basis)[:, 0]).norm(dim=1)
        across_stream = gram.diagonal(dim1=1, dim2=2)[:, 1:] - gram[:, 0, 1:].square()
        stream_share = 1 + multiples[:, 0]
        return stream_share, multiples[:, 1:] / stream_share[:, None], across_stream.clamp(min=0).sqrt(), left


def _common(offsets: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The one offset that best stands for those of the terms [..., terms], and whether it does."""
    common = (offsets * shares.square()).sum(dim=-1) / shares.square().sum(dim=-1)
    left = ((offsets - common[..., None]) * shares).norm(dim=-1)
    return common, left < MAX_LEFT_BY_SIZE * (offsets * shares).norm(dim=-1)


def _trimmed_mean(values: Tensor) -> float:
    cut = int(TRIMMED_SHARE * len(values))
    return float(values.sort().values[cut : len(values) - cut].nanmean())
