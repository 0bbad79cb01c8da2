"""How far a stored matrix is from its original, beside what rounding to its format would cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.causes import Cause
from moecheck.formats.activations import FP8_MAX
from moecheck.formats.matrix import StoredMatrix

CHUNK_WEIGHTS = 2**17
PROBED_ROWS = 8  # enough to choose between two explanations
CELL = 128  # columns of one row, which are also judged by themselves
BF16_STEP = 2**-7  # relative; quantizers often compute in bf16
SHARED_PEAK = 4  # a scale for a whole tensor may be that of a larger neighbour
SMALL_CELL = 0.1  # cells far smaller than their neighbours can underflow a shared scale, and do not matter
GAIN_SHARE = 0.4  # clipping shrinks a matrix a little, in step with the format's loss
MAX_OFFSET = 0.5
TINY = 1e-30


@dataclass(frozen=True)
class Allowance:
    """In multiples of the bound: what rounding each weight to its nearest value can be expected to lose, at most."""

    matrix: float
    cell: float


NEAREST = Allowance(1.15, 2.0)  # a cell's worst case is the root of 3
TUNED = Allowance(4.0, 60.0)  # docs/scan.md has what GPTQ took


@dataclass(frozen=True)
class Distance:
    """`error`, `bound` and `rescaling` are relative to the original's norm."""

    error: float
    bound: float
    gain: float  # the factor that best maps the original to the matrix
    size: float  # the ratio of their norms
    offset: float  # the mean of the errors, as a share of their root mean square
    worst_cell: float  # in bounds of that cell
    rescaling: float  # the part of the error that another scale for each group would take away

    @property
    def residual(self) -> float:
        """The error that is left when the gain is taken out."""
        return math.sqrt(max(self.error**2 - (self.gain - 1) ** 2, 0)) / max(abs(self.gain), TINY)

    @property
    def gain_limit(self) -> float:
        return GAIN_SHARE * self.bound + BF16_STEP / 2

    @property
    def size_limit(self) -> float:
        """Errors add to a norm."""
        return self.gain_limit + (TUNED.matrix * self.bound) ** 2 / 2

    def problem(self, allowance: Allowance) -> tuple[Cause, str] | None:
        limit = allowance.matrix * self.bound
        if self.size == 0 and self.error:
            return Cause.EXPERT_DEAD, "its weights are zero, as after a zero scale"
        if abs(self.gain - 1) > self.gain_limit and self.residual <= max(limit, 0.01):
            return Cause.SCALED, "as after a wrong scale"
        if self.error > self.bound and abs(self.offset) > MAX_OFFSET:
            return Cause.WEIGHTS_DIFFER, "they are all off one way, as after a wrong zero point or rounding"
        # An error that is spread over the matrix is in its worst cell too.
        if self.worst_cell > max(allowance.cell, 2 * self.error / max(self.bound, TINY)):
            return Cause.WRONG_SCALES, f"a part of a row is {self.worst_cell:.3g} times as far off as rounding puts it"
        # What a quantizer moves on purpose points every way, and a wrong scale moves a group along itself.
        if self.rescaling > NEAREST.matrix * self.bound and self.error <= math.hypot(self.rescaling, limit):
            return Cause.WRONG_SCALES, "its groups are each off by a factor, as after scales in another order"
        if not (self.error <= limit and abs(self.gain - 1) <= self.gain_limit and self.worst_cell <= allowance.cell):
            return Cause.WEIGHTS_DIFFER, "they are farther from the original than the format can explain"
        return None

    def problem_of_size(self) -> tuple[Cause, str] | None:
        """A rotation keeps a matrix's norm, and nothing else that can be told without it."""
        if self.size == 0 and self.error:
            return Cause.EXPERT_DEAD, "its weights are zero, as after a zero scale"
        if self.error and not abs(self.size - 1) <= self.size_limit:
            return Cause.SCALED, "as after a wrong scale"
        return None


def in_chunks(matrix: StoredMatrix) -> Iterator[slice]:
    """Whole blocks of rows, few enough that their weights in fp32 stay small."""
    block = matrix.scheme.block_rows if matrix.scheme else 1
    count = max(1, CHUNK_WEIGHTS // (matrix.columns * block)) * block
    return (slice(start, start + count) for start in range(0, len(matrix.rows), count))


@dataclass(frozen=True)
class Original:
    """A matrix before quantization, with the factors that smoothing has moved into its rows and columns."""

    matrix: StoredMatrix
    columns: Tensor | None = None
    rows: Tensor | None = None

    def __getitem__(self, part: slice) -> Tensor:
        weights = self.matrix[part].decoded()
        if self.columns is not None:
            weights = weights * self.columns
        return weights if self.rows is None else weights * self.rows[part, None]


def measure(matrix: StoredMatrix, original: Original) -> tuple[Distance, Tensor]:
    """Also gives each row's gain."""
    has_one_scale = matrix.scheme is not None and len(matrix.scale) == 1 and matrix.scheme.block_rows == 1
    peak = max(float(original[part].abs().amax()) for part in in_chunks(matrix)) if has_one_scale else None
    by_row, worst_cell = [], 0.0
    for part in in_chunks(matrix):
        weights, right = matrix[part].decoded(), original[part]
        difference = weights - right
        errors, bounds = _cell_squares(difference), _cell_squares(_steps(matrix, right, peak)) / 12
        floor = SMALL_CELL**2 * bounds.mean() + TINY
        worst_cell = max(worst_cell, float((errors / bounds.clamp(min=floor)).amax().sqrt()))
        overlaps, sizes = _group_sums(matrix, difference * right), _group_sums(matrix, right.square())
        rescaling = overlaps.square() / sizes.clamp(min=TINY)
        terms = errors, bounds, sizes, _cell_squares(weights), difference, overlaps, rescaling
        by_row.append(torch.stack([term.sum(dim=1) for term in terms]))
    sums = torch.cat(by_row, dim=1).double()
    error, bound, size, own_size, total, overlap, rescaled = sums.sum(dim=1).tolist()
    size = max(size, TINY)
    distance = Distance(
        error=math.sqrt(error / size),
        bound=math.sqrt(bound / size),
        gain=1 + overlap / size,
        size=math.sqrt(own_size / size),
        offset=total / math.sqrt(max(error, TINY) * math.prod(matrix.shape)),
        worst_cell=worst_cell,
        rescaling=math.sqrt(rescaled / size),
    )
    return distance, (1 + sums[5] / sums[2].clamp(min=TINY)).float()


def _steps(matrix: StoredMatrix, original: Tensor, tensor_peak: float | None) -> Tensor:
    """The most that the format's values can lie apart at each weight, with scales that just hold the original."""
    sizes, scheme = original.abs(), matrix.scheme
    if scheme is None:
        return sizes.mul_(BF16_STEP)
    peaks = _group_peaks(matrix, sizes) if tensor_peak is None else torch.tensor(tensor_peak)
    if not scheme.is_float:
        return sizes.mul_(2 * BF16_STEP).hypot_(peaks / (2 ** (scheme.bits - 1) - 1))
    if scheme.bits == 8:
        return sizes.mul_(1 / 8).clamp_(min=peaks * (SHARED_PEAK * 2**-9 / FP8_MAX))
    # An MX scale is a power of two, so up to twice what is needed.
    return sizes.mul_(1 / 2).clamp_(min=peaks / (6 if scheme.name == "mxfp4" else 12))


def _group_peaks(matrix: StoredMatrix, sizes: Tensor) -> Tensor:
    """What broadcasts to `sizes`. Of reordered groups, the whole row's."""
    assert matrix.scheme is not None
    group, block = matrix.scheme.group, matrix.scheme.block_rows
    if group is None or matrix.group_of_column is not None:
        return sizes.amax(dim=1, keepdim=True)
    peaks = _in_groups(sizes, group).amax(dim=2)
    if block > 1:  # gate and up may share a block, so its rows are not known here
        peaks = peaks.amax(dim=0, keepdim=True)
    return matrix.by_column(peaks)


def _group_sums(matrix: StoredMatrix, values: Tensor) -> Tensor:
    """[n, in] -> [n, groups]"""
    if matrix.group_of_column is not None:
        values = values[:, matrix.group_of_column.argsort()]
    return _in_groups(values, (matrix.scheme and matrix.scheme.group) or matrix.columns).sum(dim=2)


def _cell_squares(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_in_groups(values, CELL), dim=2).square()


def _in_groups(values: Tensor, size: int) -> Tensor:
    padding = -values.shape[1] % size
    return (F.pad(values, (0, padding)) if padding else values).unflatten(1, (-1, size))
