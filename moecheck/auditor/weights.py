"""Comparing a layer's loaded expert weights with the checkpoint's, within what their format can lose."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.auditor.judge import judge_matrix
from moecheck.auditor.model import Expert, StoredLayer
from moecheck.auditor.report import Deviation
from moecheck.causes import Cause
from moecheck.formats.weights import WeightFormat

SAME_FACTOR = 0.02


@dataclass(frozen=True)
class Difference:
    cause: Cause
    detail: str
    error: float | None = None
    limit: float = 0.0
    factor: float | None = None


def compare_weights(number: int, stored: StoredLayer, loaded: Sequence[Expert]) -> Iterator[Deviation]:
    read = stored.read_unquantized or stored.read_expert
    for expert, held in enumerate(loaded):
        original = read(expert)
        for name, matrix in stored.projections(held).items():
            if found := _compare_projection(stored, name, expert, matrix, original, len(loaded)):
                detail = f"{name}: {found.detail}"
                yield Deviation(
                    number, "weights", found.cause, detail, found.error, found.limit, found.factor, [expert]
                )
        for mine, right in zip(held, original, strict=True):
            if not (mine.bias is None or right.bias is None or torch.equal(mine.bias, right.bias.to(mine.bias))):
                yield Deviation(
                    number, "weights", Cause.WEIGHTS_DIFFER, "a bias is not the checkpoint's", experts=[expert]
                )


def check_finite(number: int, stored: StoredLayer, expert_count: int) -> Iterator[Deviation]:
    """The oracle has no answer for rows that meet NaN or infinity in the checkpoint, and so would find none wrong."""
    if experts := [expert for expert in range(expert_count) if not _is_finite(*_tensors(stored.read_expert(expert)))]:
        yield Deviation(number, "checkpoint", Cause.NON_FINITE, "the weights hold NaN or infinity", experts=experts)
    router, shared = stored.router, stored.block.shared if stored.block else None
    # A bias of minus infinity only keeps an expert out.
    bias = None if router is None or router.bias is None else router.bias.relu()
    if router and not _is_finite(router.weight, router.logit_bias, router.norm_weight, router.expert_scales, bias):
        yield Deviation(number, "checkpoint", Cause.NON_FINITE, "the router holds NaN or infinity")
    if shared and not _is_finite(*_tensors(shared.expert), shared.gate):
        yield Deviation(number, "checkpoint", Cause.NON_FINITE, "the shared expert holds NaN or infinity")
    for transform in filter(None, (stored.block.before, stored.block.after) if stored.block else ()):
        if not _is_finite(
            transform.norm_weight, *(vars(transform.projection).values() if transform.projection else ())
        ):
            detail = "a norm or projection around the experts holds NaN or infinity"
            yield Deviation(number, "checkpoint", Cause.NON_FINITE, detail)


def check_input_scales(number: int, peaks: Tensor) -> Iterator[Deviation]:
    """Any kernel that uses the checkpoint's static scales would go wrong in these experts, whichever runs here."""
    problems = {"missing or NaN": peaks.isnan(), "zero, negative or infinite": (peaks <= 0) | peaks.isinf()}
    for words, is_bad in problems.items():
        if experts := is_bad.any(dim=1).nonzero()[:, 0].tolist():
            detail = f"{words}, as when calibration never reached an expert"
            yield Deviation(number, "checkpoint", Cause.BAD_INPUT_SCALE, detail, experts=experts)


def _tensors(expert: Expert) -> list[Tensor | None]:
    return [tensor for matrix in expert for tensor in (matrix.weight, matrix.bias)]


def _is_finite(*tensors: Tensor | None) -> bool:
    return all(tensor is None or math.isfinite(tensor.sum(dtype=torch.float32)) for tensor in tensors)


def _compare_projection(
    stored: StoredLayer, name: str, expert: int, matrix: Tensor, original: Expert, count: int
) -> Difference | None:
    right, is_lossy = stored.projections(original)[name].to(matrix.dtype), stored.read_unquantized is not None
    gap = float((matrix - right).abs_().amax())
    if not math.isfinite(gap) and not matrix.isfinite().all():
        return Difference(Cause.NON_FINITE, "the weights hold NaN or infinity, as after an infinite scale")
    if gap == 0:
        if not is_lossy or torch.equal(stored.projections(stored.read_expert(expert))[name].to(right.dtype), right):
            return None
        return Difference(Cause.LEFT_UNQUANTIZED, "the weights are the checkpoint's own")
    found = _compare_matrix(matrix, right, stored.weight_format, is_lossy)
    if found and found.cause == Cause.WEIGHTS_DIFFER:
        read = stored.read_unquantized or stored.read_expert
        others = torch.stack([stored.projections(read(other))[name][:8].float() for other in range(count)])
        distances = (others - matrix[:8].float()).flatten(1).norm(dim=1) / matrix[:8].float().norm()
        if distances.min() <= max(2 * found.limit, 1e-2) and (twin := int(distances.argmin())) != expert:
            detail = f"expert {expert} holds the weights of {twin}"
            return Difference(Cause.EXPERTS_SWAPPED, detail, found.error, found.limit)
    scales = original[name == "down"].global_scale
    if found and found.factor and scales is not None and not is_lossy:
        global_scale = float(scales[0 if name == "gate" else -1])
        if abs(found.factor / global_scale - 1) < SAME_FACTOR:
            return Difference(
                Cause.GLOBAL_SCALE_DROPPED, "not divided by weight_global_scale", found.error, found.limit
            )
    return found


def _compare_matrix(
    matrix: Tensor, original: Tensor, weight_format: WeightFormat | None, is_lossy: bool
) -> Difference | None:
    # A loader may multiply in the dtype of the scales, which as a rule is bf16.
    rounding = torch.finfo(matrix.dtype if is_lossy else torch.bfloat16).eps if weight_format else 0.0
    matrix, original = matrix.float(), original.float()
    is_right, error, limit = judge_matrix(matrix, original, weight_format if is_lossy else None, rounding)
    if is_right:
        return None
    gain = float((matrix * original).sum() / original.square().sum())
    if not matrix.any():
        return Difference(Cause.EXPERT_DEAD, "the weights are zero, as after a zero scale", error, limit)
    left_by_gain = (matrix / gain - original).norm() / original.norm()
    if left_by_gain <= max(limit, 1e-2) and abs(gain - 1) > error / 4:
        return Difference(Cause.SCALED, "as after a dropped or doubled scale", error, limit, gain)
    if weight_format and _fits_with_other_scales(matrix, original, weight_format, limit):
        detail = "the values are right but some scales are not: shifted, shared or zero"
        return Difference(Cause.WRONG_SCALES, detail, error, limit)
    detail = "they are farther from the checkpoint's than the format can explain"
    return Difference(Cause.WEIGHTS_DIFFER, detail, error, limit)


def _fits_with_other_scales(matrix: Tensor, original: Tensor, weight_format: WeightFormat, limit: float) -> bool:
    ratios = weight_format.block_peaks(matrix) / weight_format.block_peaks(original)
    rescaled = original * weight_format.spread(ratios.nan_to_num(), original.shape)
    return bool((matrix - rescaled).norm() <= 1.5 * limit * rescaled.norm())
