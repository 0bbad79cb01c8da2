"""What is wrong with a stored matrix by itself, or beside the others of its layer. Few of its weights are decoded."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median, median_low

import torch
from torch import Tensor

from moecheck.auditor.scan.distance import in_chunks
from moecheck.causes import Cause
from moecheck.formats.matrix import FP8_DTYPES, StoredMatrix

SAMPLED_ROWS = 16
ZERO = 2.0**-127  # the least that an MX scale can be
# How many times larger or smaller than its layer's median each may be. docs/scan.md has Granite's spread.
MAX_SIZE_RATIO, MAX_SCALE_RATIO = 32, 1000
MAX_INPUT_RATIOS = {"gate": 50, "up": 50, "down": 10_000}  # a few experts make the model's massive activations
PLAUSIBLE_PEAKS = 1e-8, 1e8  # memory that calibration never wrote seldom lies between
SAME_SCALE = 1e-3
# The root mean square of a matrix's weights. Trained ones are near 0.02, and an inverted scale gives 50 or more.
PLAUSIBLE_SIZES = 1e-4, 30

Problem = tuple[Cause, str]


@dataclass(frozen=True)
class Summary:
    """All that is kept of a matrix."""

    format_name: str
    shape: tuple[int, int]
    size: float  # the root mean square of its weights, from a sample
    fingerprint: bytes
    largest_scale: float
    negative_share: float  # of its scales
    global_scale: float | None
    input_peak: float | None
    has_unit_input_scale: bool  # as some quantizers write in the place of calibration
    output_size: float | None  # the typical output, if its inputs come from a known norm


def unusable(matrix: StoredMatrix) -> Problem | None:
    """What no model could excuse."""
    if 0 in matrix.shape:
        return Cause.WRONG_SHAPE, f"it is {list(matrix.shape)}"
    if _has_nan(matrix):
        return Cause.NON_FINITE, "its weights hold NaN or infinity"
    if matrix.global_scale is not None and not 0 < float(matrix.global_scale) < math.inf:
        return Cause.BAD_WEIGHT_SCALE, "its global scale is zero, negative or not finite"
    least, largest = map(float, matrix.scale.aminmax())
    if not math.isfinite(least + largest):
        return Cause.BAD_WEIGHT_SCALE, "a scale is NaN or infinite"
    # Some quantizers give an integer format's scale the sign of its group's largest weight.
    if largest < 0 or (least < 0 and matrix.scheme is not None and matrix.scheme.is_float):
        return Cause.BAD_WEIGHT_SCALE, "a scale is negative"
    return None


def non_finite(pieces: Iterable[torch.Tensor], is_weight: bool) -> Problem | None:
    """Of an unquantized tensor. A mask or a clamp may be infinite."""
    for piece in pieces:
        if piece.is_floating_point() and piece.element_size() > 1 and piece.numel():
            extremes = torch.stack(piece.aminmax())
            if extremes.isnan().any() or (is_weight and extremes.isinf().any()):
                return Cause.NON_FINITE, "it holds NaN or infinity"
    return None


def unusable_input_scale(matrix: StoredMatrix) -> Problem | None:
    inputs = matrix.scheme.inputs if matrix.scheme else None
    if inputs is None or not inputs.is_static:
        return None
    if matrix.input_peak is None:
        return Cause.BAD_INPUT_SCALE, "it has none, as when calibration never reached it"
    if not PLAUSIBLE_PEAKS[0] < float(matrix.input_peak) < PLAUSIBLE_PEAKS[1]:
        return Cause.BAD_INPUT_SCALE, f"it is for inputs up to {float(matrix.input_peak):.3g}, as when never calibrated"
    return None


def zeroed_scale(matrix: StoredMatrix) -> Problem | None:
    """A group of zeros may have any scale."""
    if matrix.scale.abs().amin() > ZERO:
        return None
    for part in in_chunks(matrix):
        rows = matrix[part]
        if (rows.by_column(rows.by_row(rows.scale).abs() <= ZERO) & (rows.unscaled() != 0)).any():
            return Cause.BAD_WEIGHT_SCALE, "a scale is zero, and the values under it are not"
    return None


def is_zero(pieces: Iterable[Tensor]) -> bool:
    return all(piece.is_floating_point() and not piece.float().any() for piece in pieces)


def summarize(matrix: StoredMatrix, norm_weight: Tensor | None) -> Summary:
    """`norm_weight` is that of the norm before it."""
    sample = matrix[:: max(1, len(matrix.rows) // SAMPLED_ROWS)]
    weights = sample.decoded()
    size = _root_mean_square(weights) or max(_root_mean_square(matrix[part].decoded()) for part in in_chunks(matrix))
    output_size = None
    if norm_weight is not None and len(norm_weight) == matrix.columns:
        output_size = float((weights * norm_weight).norm(dim=1).median())
    inputs = matrix.scheme.inputs if matrix.scheme else None
    global_scale = None if matrix.global_scale is None else float(matrix.global_scale)
    least, largest = map(float, matrix.scale.aminmax())
    is_calibrated = matrix.input_peak is not None and not unusable_input_scale(matrix)
    return Summary(
        format_name=matrix.scheme.name if matrix.scheme else "none",
        shape=matrix.shape,
        size=size,
        fingerprint=hashlib.sha1(sample[:4].unscaled().numpy().tobytes(), usedforsecurity=False).digest(),
        largest_scale=max(largest, -least) / (global_scale or 1),
        negative_share=float((matrix.scale < 0).float().mean()) if least < 0 else 0.0,
        global_scale=global_scale,
        input_peak=float(matrix.input_peak) if matrix.input_peak is not None and is_calibrated else None,
        has_unit_input_scale=bool(inputs and matrix.input_peak == inputs.largest),
        output_size=output_size,
    )


def odd_weights(summaries: Mapping[int, Summary]) -> Iterator[tuple[int, Problem]]:
    """Among one projection of a layer's experts. An original would tell whether the model was trained so."""
    alive = {expert: summary for expert, summary in summaries.items() if summary.size}
    for expert in summaries.keys() - alive.keys():
        yield expert, (Cause.EXPERT_DEAD, "all its weights are zero")
    alike, by_format = defaultdict(list), defaultdict(list)
    for expert, summary in alive.items():
        alike[summary.fingerprint].append(expert)
        by_format[summary.format_name].append(summary)
    typical = {name: _medians(of_format) for name, of_format in by_format.items()}
    for expert, summary in alive.items():
        size, largest_scale, negative_share = typical[summary.format_name]
        if len(twins := alike[summary.fingerprint]) > 1:
            yield expert, (Cause.EXPERTS_DUPLICATED, f"experts {twins[0]} and {twins[1]} hold the same values")
        elif summary.format_name != "none" and (problem := implausible_size(size)):
            yield expert, problem
        elif _is_far(summary.size / size, MAX_SIZE_RATIO):
            yield expert, (Cause.BAD_WEIGHT_SCALE, f"its weights are {summary.size / size:.3g} times its layer's")
        elif (ratio := summary.largest_scale / largest_scale) > MAX_SCALE_RATIO:
            yield expert, (Cause.BAD_WEIGHT_SCALE, f"its largest scale is {ratio:.3g} times its layer's")
        elif summary.negative_share and not negative_share:
            yield expert, (Cause.BAD_WEIGHT_SCALE, "a scale is negative, unlike its layer's")


def implausible_size(size: float) -> Problem | None:
    least, most = PLAUSIBLE_SIZES
    if least <= size <= most:
        return None
    return Cause.BAD_WEIGHT_SCALE, f"its weights come out around {size:.2g}, as with scales that are inverted"


def odd_input_scales(summaries: Mapping[int, Summary], projection: str) -> Iterator[tuple[int, Problem]]:
    peaks = {expert: summary.input_peak for expert, summary in summaries.items() if summary.input_peak}
    typical = median(peaks.values()) if peaks else 0
    for expert, peak in peaks.items():
        if _is_far(peak / typical, MAX_INPUT_RATIOS[projection]):
            yield expert, (Cause.BAD_INPUT_SCALE, f"it is {peak / typical:.3g} times its layer's")


def cannot_fuse(gate: Summary, up: Summary) -> bool:
    """Engines multiply by gate and up at once, under one global scale and one input scale."""
    pairs = (gate.global_scale, up.global_scale), (gate.input_peak, up.input_peak)
    return any(one and other and not math.isclose(one, other, rel_tol=SAME_SCALE) for one, other in pairs)


def _has_nan(matrix: StoredMatrix) -> bool:
    codes = matrix.codes.mT if matrix.codes.ndim == 2 and not matrix.codes.is_contiguous() else matrix.codes
    if codes.dtype == torch.float8_e4m3fn:  # its two NaNs are the largest byte, signed and unsigned
        return int(codes.view(torch.int8).amax()) == 0x7F or int(codes.view(torch.uint8).amax()) == 0xFF
    if codes.dtype in FP8_DTYPES:
        return not all(matrix[part].unscaled().isfinite().all() for part in in_chunks(matrix))
    return codes.is_floating_point() and not all(extreme.isfinite() for extreme in codes.aminmax())


def _root_mean_square(weights: Tensor) -> float:
    return float(torch.linalg.vector_norm(weights, dtype=torch.float64)) / math.sqrt(weights.numel())


def _medians(summaries: list[Summary]) -> tuple[float, float, float]:
    return (
        median(summary.size for summary in summaries),
        median(summary.largest_scale for summary in summaries),
        median_low(summary.negative_share for summary in summaries),
    )


def _is_far(ratio: float, limit: float) -> bool:
    return not 1 / limit <= ratio <= limit
