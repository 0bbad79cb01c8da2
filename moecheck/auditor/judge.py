"""Every decision that a figure is wrong, by the numbers of limits.py. The experts and the block share these rules.

A figure is wrong if it is over a floor, and also far beyond what correct kernels give on the same rows.
"""

import torch
from torch import Tensor

from moecheck.auditor import limits
from moecheck.auditor.fitting import Fit
from moecheck.auditor.protocol import Call, LayerSpec
from moecheck.auditor.routers import Router
from moecheck.auditor.tolerance import Bias, Case, Tolerance
from moecheck.formats.weights import WeightFormat

ROWS_SIMULATED_AT_ONCE = 64


def judge_call(tolerance: Tolerance, case: Case, output: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's relative error, and whether the row is wrong. Both are [T]."""
    errors, wrong = judge_rows(tolerance, case, output)
    if wrong.any():
        return errors, wrong
    if _is_call_scaled(tolerance, case, output) or _is_term_scaled(tolerance, case, output):
        return errors, case.is_usable
    return errors, wrong


def judge_rows(tolerance: Tolerance, case: Case, output: Tensor) -> tuple[Tensor, Tensor]:
    """As `judge_call`, but each row by itself."""
    errors, tile_errors = tolerance.errors(case, output)
    wrong = _wrong_rows(tolerance, case, errors, tile_errors)
    while tolerance.has_rare_errors and len(doubtful := _rows_that_may_be_rare_errors(case, wrong)):
        tolerance.measure_tail(case.rows, doubtful)
        wrong = _wrong_rows(tolerance, case, errors, tile_errors)
    return errors, wrong


def _rows_that_may_be_rare_errors(case: Case, wrong: Tensor) -> Tensor:
    """None once one has stood out from its tail, or more are wrong than would beat all their simulations by chance."""
    rows, present = case.rows, case.picks.unique()
    failing = case.picks[wrong].unique()
    if len(failing) < limits.FEW_ROWS:
        return failing[~rows.has_tail[failing]]
    if rows.has_tail[failing].any():
        return failing[:0]
    failing = failing[~rows.row_limit[failing].isnan()]
    is_rare = len(failing) + rows.has_tail[present].sum() <= len(present) / (limits.SIMULATIONS + 1)
    return failing[: limits.FEW_ROWS] if is_rare else failing[:0]


def _wrong_rows(tolerance: Tolerance, case: Case, errors: Tensor, tile_errors: Tensor) -> Tensor:
    """Only rows that are over a floor are simulated: until each has its limit, or so many fail that it is clear."""
    rows, picks = case.rows, case.picks
    row_is_over = errors > tolerance.row_limit
    tile_is_over = tile_errors > limits.TILE_FLOOR_FACTOR * tolerance.row_limit
    is_suspect = row_is_over | tile_is_over.any(dim=1)
    at_once = limits.FEW_ROWS
    while True:
        wrong = row_is_over & (errors > rows.row_limit[picks])
        wrong |= (tile_is_over & (tile_errors > rows.tile_limit[picks])).any(dim=1)
        is_waiting = is_suspect & rows.row_limit[picks].isnan()
        if not is_waiting.any() or len(picks[wrong].unique()) >= limits.FEW_ROWS:
            return wrong | is_waiting
        waiting = picks[is_waiting].unique()
        tolerance.measure_noise(rows, waiting[tolerance.random.picks(len(waiting), min(at_once, len(waiting)))])
        at_once = ROWS_SIMULATED_AT_ONCE


def _is_call_scaled(tolerance: Tolerance, case: Case, output: Tensor) -> bool:
    """Rounding has no direction, so a factor on a whole call shows while each row is within its limit."""
    positions = case.is_usable.nonzero()[: limits.CALL_GAIN_ROWS, 0]
    picks = case.picks[positions].unique()
    if len(picks) < 2:
        return False
    offsets = _beyond_common_gain(tolerance, tolerance.metric.gains(output[positions], case[positions].expected) - 1)
    offset = torch.maximum(offsets.median(), (-offsets).median())  # the nearer to zero of the two middle ones
    if not offset > tolerance.floors.call_gain:
        return False
    averaged = len(picks)
    if case.rows.may_be_biased:
        averaged = min(averaged, limits.MAX_ROWS_AVERAGED_IF_BIASED)
    return bool(offset > limits.CALL_GAIN_SIGMAS * tolerance.gain_noise(case.rows, picks) / averaged**0.5)


def _is_term_scaled(tolerance: Tolerance, case: Case, output: Tensor) -> bool:
    """Likewise for the routed or the shared expert's term of a block, which may be a small part of its output."""
    if case.rows.shared is None or len(case) < limits.MIN_ROWS_FOR_MEDIAN:
        return False
    case, output = case.first(2 * limits.MIN_ROWS_FOR_MEDIAN), output[: 2 * limits.MIN_ROWS_FOR_MEDIAN]
    offsets, shares = tolerance.metric.term_offsets(case.terms, output - case.expected)
    offsets[:, 0] = _beyond_common_gain(tolerance, offsets[:, 0])
    return bool(MedianTest(offsets * shares, term_floor(tolerance)).is_wrong.any())


def _beyond_common_gain(tolerance: Tolerance, offsets: Tensor) -> Tensor:
    """The routed experts may have any part of the gain that a margin in unknown scales gives them all."""
    common = tolerance.fit.common_gain
    return offsets - offsets.clamp(min(common, 0), max(common, 0))


def term_floor(tolerance: Tolerance) -> float:
    """The least that a steady factor on one term must move a block's output."""
    return max(tolerance.row_limit / 2, tolerance.floors.gain)


def scaled_terms(offsets: Tensor, shares: Tensor, floor: float, dtype: torch.dtype) -> Tensor:
    """[2]: whether the block's routed and shared terms are off by a steady factor. The first two are [T, 2]."""
    moves_the_sum = (offsets * shares).median(dim=0).values.abs() > limits.ABSORBED_EPS * torch.finfo(dtype).eps
    return MedianTest(offsets, floor).is_wrong & moves_the_sum


def expert_tests(gains: Tensor, twin_errors: Tensor, floor: float, bias: Bias) -> list["MedianTest"]:
    """Of each expert's gain against the others', of its gain itself, and of the error that its twin rows share.

    Any fault of weights or formula leaves the last. The first two arguments are [rows, experts].
    """
    return [
        MedianTest(gains - bias.common_gain, (limits.BIAS_FACTOR * bias.own_gain).clamp(min=floor)),
        MedianTest(gains, (limits.BIAS_FACTOR * bias.gain).clamp(min=floor)),
        MedianTest(twin_errors, (limits.BIAS_FACTOR * bias.twin_error).clamp(min=limits.TWIN_FLOOR_FACTOR * floor)),
    ]


def wrong_columns(tolerance: Tolerance, output: Tensor, expected: Tensor) -> Tensor:
    """Those that are off by a steady factor, against the others."""
    usual_gain = tolerance.metric.gains(output, expected).nanmedian()
    offsets = (output / (expected * usual_gain) - 1).nan_to_num(0, 0, 0)
    floor = max(tolerance.floors.row, tolerance.row_limit / 2)
    return MedianTest(offsets, floor).is_wrong.nonzero()[:, 0]


class MedianTest:
    """For each column of `values` [n, m], whether its median is beyond the floor.

    Its bounds come from the rows' order alone, so no shape of noise is assumed.
    """

    def __init__(self, values: Tensor, floor: Tensor | float) -> None:
        self._sorted, self._floor = values.nan_to_num(0).sort(dim=0).values, floor
        self._median = self._sorted[len(values) // 2]

    @property
    def is_wrong(self) -> Tensor:
        low, high = self._bounds(limits.WRONG_SIGMAS)
        is_sure = (torch.maximum(low, -high) > self._floor / 2) & (len(self._sorted) >= limits.MIN_ROWS_FOR_MEDIAN)
        return is_sure & (self._median.abs() > self._floor)

    @property
    def is_clear(self) -> Tensor:
        low, high = self._bounds(limits.CLEAR_SIGMAS)
        return (torch.maximum(-low, high) < self._floor / limits.FLOOR_SHARE) & (self._median.abs() <= self._floor)

    @property
    def resolution(self) -> Tensor:
        """The smallest median that these values rule out."""
        low, high = self._bounds(limits.CLEAR_SIGMAS)
        return torch.maximum(-low, high).clamp(min=self._floor / limits.FLOOR_SHARE)

    @property
    def doubt(self) -> Tensor:
        return self._median.abs() / self._floor

    def _bounds(self, sigmas: float) -> tuple[Tensor, Tensor]:
        count = len(self._sorted)
        rank = max(0, int((count - sigmas * count**0.5) / 2))
        return self._sorted[rank], self._sorted[count - 1 - rank]


def judge_routing(router: Router, routed: Call) -> tuple[Tensor, Tensor]:
    """[T] twice: the rows with the wrong experts, and those with the wrong weights for the experts that they have."""
    if routed.topk_ids.shape[1] != router.top_k:
        every_row = routed.topk_ids.new_ones(len(routed), dtype=torch.bool)
        return every_row, every_row
    router = router.for_rows(routed.hidden_states)
    logits = router.logits(routed.hidden_states)
    logit_error = router.logit_error(routed.hidden_states)
    topk_ids = routed.topk_ids.long().clamp(0, logits.shape[1] - 1)
    is_out_of_range = (topk_ids != routed.topk_ids).any(dim=1)
    wrong_choice = is_out_of_range | ~router.could_choose(logits, logit_error, topk_ids)
    if not routed.topk_weights.numel():  # only the experts are in sight
        return wrong_choice, torch.zeros_like(wrong_choice)

    eps = max(torch.finfo(router.dtype).eps, torch.finfo(routed.topk_weights.dtype).eps)
    from_logits = (2 * logit_error.gather(1, topk_ids).amax(dim=1, keepdim=True)).expm1()  # its own, and the sum's
    limit = from_logits + max(limits.WEIGHT_EPS_FACTOR * eps, limits.MIN_WEIGHT_ERROR)
    expected = router.weights(logits, topk_ids)
    negligible = limits.NEGLIGIBLE_WEIGHT * expected.amax(dim=1, keepdim=True)
    is_near = (routed.topk_weights - expected).abs() <= limit * expected + negligible
    wrong_weights = ~is_near.all(dim=1) & router.has_steady_weights(logits, logit_error, topk_ids)
    # In 16 bits one row's limit is some percent, but rounding has no direction.
    gains = routed.topk_weights.float().sum(dim=1) / expected.sum(dim=1)
    return wrong_choice, wrong_weights | MedianTest(gains[:, None] - 1, limits.WEIGHT_GAIN_FLOOR).is_wrong


def is_misrouted(router: Router, routed: Call) -> Tensor:
    wrong_choice, wrong_weights = judge_routing(router, routed)
    return wrong_choice | wrong_weights


def judge_matrix(
    matrix: Tensor, original: Tensor, lossy_format: WeightFormat | None, rounding: float
) -> tuple[bool, float, float]:
    """Return whether a loaded matrix is right, its relative error, and that error's limit."""
    losses, sizes = (matrix - original).norm(dim=1), original.norm(dim=1)
    row_limits, matrix_limit = _format_limits(original, sizes, lossy_format)
    error, limit = float(losses.norm() / sizes.norm()), matrix_limit + rounding
    gain = float((matrix * original).sum() / sizes.square().sum())
    rows_are_right = bool((losses <= row_limits + rounding * sizes).all())
    return rows_are_right and error <= limit and abs(gain - 1) <= limits.MATRIX_GAIN_SHARE * limit, error, limit


def _format_limits(original: Tensor, sizes: Tensor, weight_format: WeightFormat | None) -> tuple[Tensor, float]:
    """The most that each row can lose, and the most that the matrix can, relative to its norm."""
    if weight_format is None:
        return torch.zeros_like(sizes), 0.0
    if weight_format.row_loss and weight_format.matrix_loss:
        return weight_format.row_loss * sizes.clamp(min=limits.SMALL_ROW * sizes.mean()), weight_format.matrix_loss
    steps = weight_format.block_peaks(original) / (weight_format.magnitudes - 1.5)
    row_steps = steps.norm(dim=1) * min(weight_format.block(original.shape[1])[1], original.shape[1]) ** 0.5
    return limits.ROW_STEPS * row_steps, limits.MATRIX_STEPS * float(row_steps.norm() / sizes.norm())


def loses_too_much(fit: Fit) -> bool:
    """Scales that are static, or of no known kind, may clip or flush. What any others lose is the format's own."""
    activations, scaling = fit.rounding.activations, fit.rounding.scaling
    if not (activations and scaling and (scaling.is_static or fit.is_unknown)):
        return False
    return fit.loss > max(limits.loss_ceiling(activations), limits.USUAL_LOSS_FACTOR * fit.usual_loss)


def has_wrong_scales(fit: Fit) -> bool:
    """Whether the match itself shows that they are wrong. A scale of 1 may do on these rows, and not on others."""
    return not fit.is_unknown and (loses_too_much(fit) or fit.rounding.ignores_calibration)


def loses_too_little(fit: Fit) -> bool:
    """The kernel does not round to the format that it declares."""
    if not fit.is_unknown:
        return False
    least = min(limits.MIN_SHARE_OF_USUAL_LOSS * fit.usual_loss, limits.MIN_SHARE_OF_FINEST_LOSS * fit.finest_loss)
    return fit.loss < least


def is_blind(typical_row_limit: float) -> bool:
    return not typical_row_limit < limits.ROW_LIMIT_CEILING


def must_fit_in_memory(tokens: int, spec: LayerSpec, asked_for: tuple[int, ...]) -> bool:
    """A size that the user or the engine allows is never excused."""
    return tokens in asked_for or tokens <= (spec.max_tokens or limits.MAX_TOKENS_THAT_MUST_FIT)
