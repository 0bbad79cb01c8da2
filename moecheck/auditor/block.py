"""The audit of a whole block: block(x) must equal after(routed_scale * experts(before(x))) + shared(x)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.auditor import limits
from moecheck.auditor.calls import LARGE_INPUTS, PAST_CLAMP, CallMaker, scaled_to_peak
from moecheck.auditor.fitting import TYPICAL_QUANTILE
from moecheck.auditor.judge import MedianTest, scaled_terms
from moecheck.auditor.mistakes import misapplied_routed_scale, repeated_reduction
from moecheck.auditor.model import Block, StoredLayer, Transform
from moecheck.auditor.oracle import FIRST, shared_as_routed, shared_output
from moecheck.auditor.protocol import Call, by_rank
from moecheck.auditor.report import Deviation
from moecheck.auditor.rounding import RMS_OF_EPS, Operands, Rounding, Spread
from moecheck.auditor.routers import Router
from moecheck.auditor.tolerance import Case, Metric, Rows, Tolerance
from moecheck.auditor.trial import Bench, Trial
from moecheck.causes import Cause
from moecheck.formats.activations import ActivationFormat

POOL_ROWS = 128
CANDIDATE_ROWS = 1024  # of which those are kept that have no near-tie
ROWS_FOR_NOISE = 16
ROWS_FOR_TERMS = 64
ROWS_PAST_CLAMP = 32
ROWS_FOR_A_FACTOR = 8  # a smaller size is called until it has so many
MAX_LEFT_BY_FACTORS = 0.7  # of the error, if they are to explain it
MAX_FACTOR_OF_A_LOST_TERM = 0.2
MAIN_TERM_FACTOR = 3  # a term that is off by this much more than the other is the wrong one


@dataclass(frozen=True)
class BlockTolerance(Tolerance):
    """The experts' rounding, with that of the router's weights and of the dense parts, on the block's rows."""

    router: Router
    block: Block

    @property
    def has_rare_errors(self) -> bool:
        return super().has_rare_errors or bool(self.block.dense_formats)

    @property
    def is_close(self) -> bool:
        return super().is_close and not (self.block.dense_formats or self.block.before)

    def rows(self, call: Call, is_clear: Tensor | None = None) -> Rows:
        return self.rows_giving(call, *_block_output(self, self.block, call), is_clear)

    def rows_giving(
        self, call: Call, expected: Tensor, squares: Tensor, shared: Tensor | None, is_clear: Tensor | None = None
    ) -> Rows:
        rows = self._rows(of_experts(self.block, call), expected, squares, is_clear)
        may_be_biased = rows.may_be_biased or bool(self.block.dense_formats)
        return replace(rows, call=call, may_be_biased=may_be_biased, shared=shared)

    def simulate(self, rows: Rows, picks: Tensor, times: int, spread: Spread) -> Tensor:
        call = rows.call[picks.repeat(times)]
        logits = self.router.logits(call.hidden_states)
        logits += RMS_OF_EPS * self.router.logit_error(call.hidden_states) * self.random.normal(*logits.shape)
        block, topk_weights = self.block, self.router.weights(logits, call.topk_ids)
        inner = Call(self._simulated(block.before, call.hidden_states), call.topk_ids, topk_weights)
        output = block.routed_scale * rows.rounding.simulate(self.oracle, inner, self.random, spread)
        output = self._simulated(block.after, output)
        if block.shared:
            rounding = _dense_rounding(block.shared.quantized_to, self.fit.rounding)
            output += rounding.simulate(*shared_as_routed(block.shared, call.hidden_states), self.random)
        return output.unflatten(0, (times, -1))

    def _simulated(self, transform: Transform | None, rows: Tensor) -> Tensor:
        if transform is None:
            return rows
        rounding = _dense_rounding(transform.quantized_to, self.fit.rounding)
        return rounding.simulate_transform(transform, rows, self.random)


def block_tolerance(
    inner: Tolerance, stored: StoredLayer, router: Router, block: Block, call: Call
) -> tuple[BlockTolerance, Rows]:
    """From the experts' tolerance and some clearly routed rows, which come back with what they should give."""
    expected, squares, shared = _block_output(inner, block, call)
    floors = limits.block_floors(inner.floors, stored)
    tolerance = BlockTolerance(inner.oracle, inner.fit, floors, Metric(squares), inner.random, router, block)
    rows = tolerance.rows_giving(call, expected, squares, shared)
    sample = Case(rows, inner.random.picks(len(call), ROWS_FOR_NOISE))
    errors, _ = tolerance.errors(sample, tolerance.simulate(rows, sample.picks, 1, Spread(inner.fit.first_headroom))[0])
    noise = float(errors.quantile(TYPICAL_QUANTILE).nan_to_num(0, 0))
    return replace(tolerance, fit=replace(inner.fit, noise=noise)), rows


def of_experts(block: Block, call: Call) -> Call:
    """The experts' call, from one with the block's rows."""
    return replace(call, hidden_states=block.experts_input(call.hidden_states))


def _block_output(tolerance: Tolerance, block: Block, call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
    """As the oracle's, and then the shared expert's part of it."""
    routed, squares = tolerance.oracle(of_experts(block, call), tolerance.fit.linear)
    squares = block.routed_scale**2 * squares
    if block.after:
        squares = block.after.squares(block.routed_scale * routed, squares)
    routed = block.routed_term(routed)
    if block.shared is None:
        return routed, squares, None
    shared = shared_output(block.shared, call.hidden_states)
    return routed + shared, squares + shared.square(), shared


class BlockAudit:
    def __init__(self, experts: Bench, maker: CallMaker, router: Router, block: Block, call: Call) -> None:
        """`call` is what `clearly_routed` gave."""
        self._router, self._block = router, block
        tolerance, rows = block_tolerance(experts.tolerance, maker.stored, router, block, call)
        self.bench = Bench(experts.layer, tolerance, experts.caller, experts.max_tokens, "block")
        self.maker = replace(maker, tolerance=tolerance, pool=rows)
        self.smallest_gain = 0.0  # of the routed term, that `check_terms` would have seen

    def run(self, count: int) -> Trial:
        if count < ROWS_FOR_A_FACTOR:
            return self.bench.run_in_calls(self.maker.draw(ROWS_FOR_A_FACTOR), count)
        return self.bench.run(self.maker.draw(count))

    def run_past_clamp(self) -> Trial:
        """Ordinary rows never reach the shared expert's clamp."""
        assert self._block.shared
        rows = scaled_to_peak(self.maker.pool.call.hidden_states, self._block.shared.expert[FIRST], PAST_CLAMP)
        call, is_clear = _routed(self._router, rows)
        count = min(ROWS_PAST_CLAMP, self.bench.max_tokens or ROWS_PAST_CLAMP)
        return self.bench.run(self.maker.draw(count, self.bench.tolerance.rows(call, is_clear), LARGE_INPUTS))

    def explain(self, trial: Trial) -> Deviation:
        number, tolerance = self.bench.layer.spec.number, self.bench.tolerance
        if trial.contract_violation:
            return Deviation(number, "block", *trial.contract_violation)
        rows = trial.wrong.nonzero()[:ROWS_FOR_TERMS, 0]
        case, output = trial.case[rows], trial.output[rows]
        if not output.isfinite().all():
            return Deviation(number, "block", Cause.NON_FINITE, "its output holds NaN or infinity")
        cause, detail = _explain_terms(tolerance.metric, self.maker.stored, case.terms, output - case.expected)
        if case.occasion == LARGE_INPUTS:
            cause, detail = Cause.SHARED_EXPERT, f"it is wrong only {LARGE_INPUTS}, which reach its clamp"
        error = float(trial.errors[rows].max())
        limit = tolerance.row_limit if error > tolerance.row_limit else tolerance.floors.call_gain
        return Deviation(number, "block", cause, detail, error, limit)

    def check_terms(self) -> list[Deviation]:
        """A small factor on one term. The routed one is the kernel's own output here, so its rounding drops out."""
        layer, tolerance = self.bench.layer, self.bench.tolerance
        case = self.maker.draw(ROWS_FOR_TERMS)
        size = min(ROWS_FOR_TERMS, self.bench.max_tokens or ROWS_FOR_TERMS)
        parts = [case[positions] for positions in torch.arange(len(case), device=case.picks.device).split(size)]
        terms = case.terms
        terms[:, :, 0] = self._block.routed_term(torch.cat([self._kernels_own(part) for part in parts]))
        outputs = self.bench.run_in_calls(case, size)
        if outputs.failed:
            return [replace(self.explain(outputs), ranks=list(outputs.ranks))]
        difference = outputs.output - terms.sum(dim=2)
        offsets, shares = tolerance.metric.term_offsets(terms, difference)
        self.smallest_gain = float(MedianTest(offsets, tolerance.floors.gain).resolution[0])
        if not scaled_terms(offsets, shares, tolerance.floors.gain, layer.spec.dtype).any():
            return []
        return [
            Deviation(
                layer.spec.number, "block", *_explain_terms(tolerance.metric, self.maker.stored, terms, difference)
            )
        ]

    def _kernels_own(self, case: Case) -> Tensor:
        """The routed experts' output, with the routing that the block gives them where that is in sight."""
        layer, call = self.bench.layer, case.call
        if routing := layer.run_router(call.hidden_states.clone()):
            call = Call(call.hidden_states, by_rank(routing[0])[0], by_rank(routing[1])[0])
        if layer.spec.takes_logits:
            call = replace(call, router_logits=self._router.logits(call.hidden_states).to(self._router.logits_dtype))
        return by_rank(layer.run_experts(of_experts(self._block, call).map(torch.clone)))[0].float()


def _explain_terms(metric: Metric, stored: StoredLayer, terms: Tensor, difference: Tensor) -> tuple[Cause, str]:
    if found := explain_by_factors(metric, stored, terms, difference):
        return found
    if stored.block and stored.block.has_transforms:
        shared = ", or in the shared expert" if stored.block.shared else ""
        return Cause.UNEXPLAINED, f"the experts and the router are right, so it lies in a norm or projection{shared}"
    if stored.block and stored.block.shared:
        detail = "the output is not the routed experts' plus the shared expert's"
        return Cause.SHARED_EXPERT, f"{detail}; a fault of every dense layer looks the same from this block"
    return Cause.UNEXPLAINED, "the output is not that of the routed experts"


def explain_by_factors(
    metric: Metric, stored: StoredLayer, terms: Tensor, difference: Tensor
) -> tuple[Cause, str] | None:
    offsets = metric.term_offsets(terms, difference)[0].median(dim=0).values
    left = metric.norm(difference - terms @ offsets).median()
    if not left < MAX_LEFT_BY_FACTORS * metric.norm(difference).median():
        return None
    of_each = metric.norm(terms.mT).median(dim=0).values
    is_lost = (1 + offsets).abs() < MAX_FACTOR_OF_A_LOST_TERM
    if (is_lost & (of_each > 0) & (left > MAX_LEFT_BY_FACTORS * of_each)).any():
        return None  # something as large, and unrelated, stands in its place
    of_routed, of_shared = metric.norm((terms * offsets).mT).median(dim=0).values
    routed_factor, shared_factor = (1 + offsets).tolist()
    if of_shared > MAIN_TERM_FACTOR * of_routed:
        return Cause.SHARED_EXPERT, f"it counts x{round(shared_factor, 3) + 0:g}"
    detail = f"the routed experts count x{routed_factor:.3g}"
    mistake = misapplied_routed_scale(stored, routed_factor) or repeated_reduction(routed_factor)
    if of_routed < MAIN_TERM_FACTOR * of_shared or abs(shared_factor - routed_factor) < abs(routed_factor - 1) / 4:
        detail += f", and the shared expert x{shared_factor:.3g}"
        mistake = repeated_reduction(routed_factor) if abs(shared_factor - routed_factor) < 0.1 else None
    return Cause.ROUTED_SCALE, f"{detail}, {mistake}" if mistake else detail


def clearly_routed(maker: CallMaker, router: Router) -> Call:
    """Rows that go to the same experts in a call of any size, however the router rounds. There may be none."""
    hidden_states = maker.router_rows(CANDIDATE_ROWS)
    call, is_clear = _routed(router, hidden_states[hidden_states.any(dim=1)])
    clear = is_clear.nonzero()[: 2 * POOL_ROWS, 0]
    return call[clear[maker.random.uniform(len(clear)).argsort()[:POOL_ROWS]]]


def _routed(router: Router, hidden_states: Tensor) -> tuple[Call, Tensor]:
    """And which rows have no near-tie."""
    router = router.for_rows(hidden_states)
    logits = router.logits(hidden_states)
    topk_ids, topk_weights = router.route(logits)
    is_clear = router.must_choose(logits, router.logit_error(hidden_states), topk_ids, topk_ids)
    return Call(hidden_states, topk_ids, topk_weights), is_clear


def _dense_rounding(inputs: ActivationFormat | None, in_experts: Rounding) -> Rounding:
    """The engine's dense kernels do not show themselves, so only the size of their noise is known."""
    if inputs is None:
        return Rounding(in_experts.dtype)
    weights = Operands("quantized weights", inputs.round_trip) if inputs.bits == 8 else None
    return Rounding(torch.bfloat16, inputs, operands=weights)
