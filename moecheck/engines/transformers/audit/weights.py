"""Holding a layer's loaded expert weights against the checkpoint's, within what their format can lose."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from moecheck.engines.auditing import Deviation
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.quant import Format

# Rounding to the nearest step loses at most half of one on every weight, and 0.29 of one on average.
ROW_STEPS, MATRIX_STEPS = 0.51, 0.36
# Clipping shrinks a matrix a little, in step with the format's loss. A wrong scale moves all of it one way.
GAIN_SHARE = 0.4
# Rows far smaller than their matrix can underflow a shared scale, and do not matter.
SMALL_ROW = 0.1
SAME_FACTOR = 0.02

GlobalScales = Callable[[], Mapping[str, Tensor]]


def compare_weights(
    layer: MoeLayer, stored: Mapping[str, Tensor], form: Format | None, global_scales: GlobalScales | None = None
) -> Iterator[Deviation]:
    """`global_scales` is given for a quantized checkpoint: it is in the format already, so none of its loss is due."""
    loaded = layer.experts.state_dict()
    stored = {name: tensor.to(loaded[name].device) for name, tensor in stored.items()}
    for name, projection in layer.projections(stored).items():
        mine = layer.projections()[name]
        for expert, (matrix, original) in enumerate(zip(mine, projection, strict=True)):
            if found := _compare_matrix(matrix, original.to(matrix.dtype), form, lossy=not global_scales):
                cause, detail, error, limit, factor = found
                if cause == "weights differ" and (twin := _twin(matrix, projection, limit)) not in (None, expert):
                    cause, detail = "experts swapped", f"expert {expert} holds the weights of {twin}"
                if factor and global_scales and abs(factor / global_scales()[name][expert].mean() - 1) < SAME_FACTOR:
                    cause, detail, factor = "global scale dropped", "not divided by weight_global_scale", None
                yield Deviation(layer.number, "weights", cause, f"{name}: {detail}", error, limit, factor, [expert])
    for name, tensor in stored.items():
        if not name.endswith("_proj") and not torch.equal(loaded[name], tensor.to(loaded[name].dtype)):
            yield Deviation(layer.number, "weights", "weights differ", f"{name} is not the checkpoint's")


Found = tuple[str, str, float | None, float, float | None]  # cause, detail, error, limit, factor


def _compare_matrix(matrix: Tensor, original: Tensor, form: Format | None, lossy: bool) -> Found | None:
    # The sum is finite only if every weight is, and is much the quickest way to ask.
    if not matrix.sum(dtype=torch.float32).isfinite():
        return "non-finite", "the weights hold NaN or infinity, as after an infinite scale", None, 0.0, None
    if torch.equal(matrix, original):
        if form is None or not lossy or torch.equal(form.round_trip(original).to(original.dtype), original):
            return None
        return "left unquantized", f"the weights are the checkpoint's own, not {form.name}", None, 0.0, None
    # A loader may multiply in the dtype of the scales, which as a rule is bf16.
    rounding = torch.finfo(matrix.dtype if lossy else torch.bfloat16).eps if form else 0.0
    matrix, original = matrix.float(), original.float()
    losses, sizes = (matrix - original).norm(dim=1), original.norm(dim=1)
    row_limits, matrix_limit = _limits(original, sizes, form if lossy else None)
    error, limit = float(losses.norm() / sizes.norm()), matrix_limit + rounding
    gain = float((matrix * original).sum() / sizes.square().sum())
    if error <= limit and (losses <= row_limits + rounding * sizes).all() and abs(gain - 1) <= GAIN_SHARE * limit:
        return None
    if not matrix.any():
        return "expert dead", "the weights are zero, as after a zero scale", error, limit, None
    if gain and (matrix / gain - original).norm() / sizes.norm() <= max(limit, 1e-2) and abs(gain - 1) > error / 4:
        return "scaled", "as after a dropped or doubled scale", error, limit, gain
    if form and _fits_with_other_scales(matrix, original, form, limit):
        return (
            "wrong scales",
            "the values are right but some scales are not: shifted, shared or zero",
            error,
            limit,
            None,
        )
    return "weights differ", "they are farther from the checkpoint's than the format can explain", error, limit, None


def _limits(original: Tensor, sizes: Tensor, form: Format | None) -> tuple[Tensor, float]:
    """The most that each row can lose, and the most that the matrix can, relative to its norm."""
    if form is None:
        return torch.zeros_like(sizes), 0.0
    if form.row_loss and form.matrix_loss:
        return form.row_loss * sizes.clamp(min=SMALL_ROW * sizes.mean()), form.matrix_loss
    steps = form.block_peaks(original) / (form.magnitudes - 1.5)
    row_steps = steps.norm(dim=1) * min(form.block(original.shape[1])[1], original.shape[1]) ** 0.5
    return ROW_STEPS * row_steps, MATRIX_STEPS * float(row_steps.norm() / sizes.norm())


def _fits_with_other_scales(matrix: Tensor, original: Tensor, form: Format, limit: float) -> bool:
    mine, theirs = form.block_peaks(matrix), form.block_peaks(original)
    rescaled = original * form.spread((mine / theirs).nan_to_num(), original.shape)
    return bool((matrix - rescaled).norm() <= 1.5 * limit * rescaled.norm())


def _twin(matrix: Tensor, projection: Tensor, limit: float) -> int | None:
    """The expert of the checkpoint that this matrix belongs to, judged on a few rows."""
    sample, candidates = matrix[:8].float(), projection[:, :8].float()
    distances = (candidates - sample).flatten(1).norm(dim=1) / sample.norm()
    return int(distances.argmin()) if distances.min() <= max(2 * limit, 1e-2) else None
