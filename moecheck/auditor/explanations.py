"""Naming a cause: each explanation predicts the wrong rows, and counts only if its prediction fits them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.auditor.calls import LARGE_INPUTS
from moecheck.auditor.mistakes import (
    Mistake,
    each_slot,
    misapplied_routed_scale,
    mistaken_formulas,
    mistaken_routers,
    mistaken_scales,
    repeated_reduction,
    rounded_biases,
    weight_on_input,
    with_clamped_gate,
    with_saturation,
)
from moecheck.auditor.model import StoredLayer
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.protocol import Call
from moecheck.auditor.report import short_ranges
from moecheck.auditor.rounding import Rounding
from moecheck.auditor.systematic import steadily_wrong_columns, twin_errors
from moecheck.auditor.tolerance import Tolerance, relative
from moecheck.auditor.trial import Trial
from moecheck.causes import Cause

MAX_ROWS = 32
SHARE_TO_FIT = 0.8  # of the rows
MAX_ERROR_LEFT = 0.6  # of a row's error, once the prediction is taken away
SURE_TO_SHOW = 3  # a change of a row's router weights, in row limits
MAX_EXPERTS_SHOWN = 3
MAX_BOUND_EXPONENT, FINEST_BOUND_STEP = 24, 0.01  # of a clamp that is searched for, in powers of two
MAX_LEFT_BY_CLAMP = 0.25  # of the clamped output


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    detail: str
    prediction: Tensor
    factor: float | None = None


class WrongRows:
    def __init__(self, tolerance: Tolerance, stored: StoredLayer, trial: Trial, wrong: Tensor, by_expert: bool) -> None:
        """`wrong` [T] is some of the trial's wrong rows. `by_expert`: they are all the rows of their experts."""
        self._tolerance, self._stored, self._trial, self._by_expert = tolerance, stored, trial, by_expert
        self._all = wrong.nonzero()[:, 0]
        self._sample = self._all[torch.linspace(0, len(self._all) - 1, min(len(self._all), MAX_ROWS)).long()]
        self._case, self._output = trial.case[self._sample], trial.output[self._sample]
        self._gains = tolerance.metric.gains(trial.output, trial.case.expected)

    def explanation(self) -> Explanation:
        if not self._trial.output[self._all].isfinite().all():
            return Explanation(Cause.NON_FINITE, f"the output holds NaN or infinity{self._in_rows()}", self._output)
        for candidate in self._mistaken(mistaken_scales(self._tolerance.oracle, self._stored)):
            if self._fits(candidate.prediction):  # it would pass for a factor on each expert
                return candidate
        if self._trial.is_systematic and (scaled := self._steady_factor()):
            return scaled
        fitting = (candidate for candidate in self._candidates() if self._fits(candidate.prediction))
        best = next(fitting, None)
        fits_closely = best is not None and self._left_of_output(best.prediction) < MAX_LEFT_BY_CLAMP
        if self._case.occasion == LARGE_INPUTS and not fits_closely and (clamp := self._clamp()):
            return clamp
        if best and self._residuals(best.prediction).median() > 1.5 * self._tolerance.fit.noise + 1e-4:
            best = min([best, *fitting], key=lambda found: float(self._residuals(found.prediction).median()))
        return best or self._low_precision() or Explanation(Cause.UNEXPLAINED, self._whereabouts(), self._output)

    def _candidates(self) -> Iterator[Explanation]:
        """The cheap and the specific come first."""
        yield self._zero()
        if not self._case.is_isolated:  # there, weights that are not renormalised are much like a factor
            yield from self._own_routing()
        yield self._scaled()
        if self._case.is_isolated:
            yield self._each_expert_scaled()
        yield from self._repeated_rows()
        yield from self._stale()
        if self._case.is_isolated:
            yield from self._own_routing()
        yield from self._router_weights()
        yield from self._mistaken(mistaken_formulas(self._tolerance.oracle, self._stored))
        if self._case.is_isolated:
            yield self._other_experts()
        yield from self._reweighted_slots()

    def _predict(self, call: Call, oracle: Oracle | None = None) -> Tensor:
        return (oracle or self._tolerance.oracle)(call, self._tolerance.fit.linear)[0]

    def _residuals(self, prediction: Tensor) -> Tensor:
        metric = self._tolerance.metric
        return metric.errors(self._output - prediction, torch.maximum(self._case.size, metric.norm(prediction)))

    def _fits(self, prediction: Tensor) -> bool:
        metric, limit = self._tolerance.metric, self._tolerance.row_limit
        is_nearer = metric.norm(self._output - prediction) < MAX_ERROR_LEFT * metric.norm(
            self._output - self._case.expected
        )
        return bool((is_nearer & (self._residuals(prediction) <= limit)).float().mean() >= SHARE_TO_FIT)

    def _steady_factor(self) -> Explanation | None:
        """Under the noise no single row can tell. A factor fits if it leaves the twins no error in common."""
        case, rows = self._trial.case, self._all
        pairs = self._trial.wrong[: len(case) // 2] & torch.isin(case.lead_experts, case.lead_experts[rows]).chunk(2)[0]

        def common_error(factors: Tensor | float) -> float:
            difference = self._trial.output - case.expected * factors
            return float(twin_errors(self._tolerance, difference, case.size)[pairs].nanmedian())

        scaled, before, factors = self._scaled(), common_error(1.0), self._expert_factors()
        offsets = (factors[rows] - 1).abs()
        if offsets.median() < self._tolerance.floors.gain:
            return None
        if common_error(factors[:, None]) > max(MAX_ERROR_LEFT * before, self._tolerance.fit.noise / 2):
            return None
        is_one_factor = (factors[rows] - (scaled.factor or 1)).abs().quantile(0.9) < offsets.median() / 3
        return scaled if is_one_factor else self._each_expert_scaled()

    def _clamp(self) -> Explanation | None:
        """Far past its bound, so little is left that it would pass for zeros or a factor."""
        oracle, call = self._tolerance.oracle, self._case.call

        def with_capped_scale(bound: float) -> Tensor:
            capped = replace(call, hidden_states=call.hidden_states.clamp(-bound, bound))
            return self._predict(capped, with_saturation(oracle, bound))

        ways: list[tuple[Cause, str, Callable[[float], Tensor]]] = [
            (Cause.WRONG_SCALES, "the activations' scale has a cap, which clips them", with_capped_scale),
            (Cause.WRONG_ACTIVATION, "it saturates", lambda bound: self._predict(call, with_saturation(oracle, bound))),
            (
                Cause.WRONG_ACTIVATION,
                "gate and up are clamped",
                lambda at: self._predict(call, with_clamped_gate(oracle, at)),
            ),
        ]
        explanations = []
        for cause, detail, predict in ways[0 if self._tolerance.fit.rounding.activations else 1 :]:
            bound = self._best_bound(predict)
            explanations.append(Explanation(cause, f"{detail} at about {float(f'{bound:.2g}'):,g}", predict(bound)))
        best = min(explanations, key=lambda found: self._left_of_output(found.prediction))
        most = min(MAX_LEFT_BY_CLAMP, MAX_ERROR_LEFT * self._left_of_output(self._case.expected))
        return best if self._left_of_output(best.prediction) < most else None

    def _best_bound(self, predict: Callable[[float], Tensor]) -> float:
        def left(exponent: float) -> float:
            return self._left_of_output(predict(2**exponent))

        exponent: float = min(range(MAX_BOUND_EXPONENT), key=left)
        step = 0.5
        while step > FINEST_BOUND_STEP:
            exponent = min((exponent - step, exponent, exponent + step), key=left)
            step /= 2
        return 2**exponent

    def _left_of_output(self, prediction: Tensor) -> float:
        metric = self._tolerance.metric
        return float(metric.errors(self._output - prediction, metric.norm(self._output)).median())

    def _zero(self) -> Explanation:
        zero, count = torch.zeros_like(self._output), len(self._trial.case)
        slots = self._trial.case.call.topk_weights[self._all].abs().argmax(dim=1).unique()
        if self._by_expert:
            return Explanation(Cause.EXPERT_DEAD, "its output is zero", zero)
        if len(self._all) == count:
            return Explanation(Cause.ROWS_DROPPED, "every row is zero", zero)
        if self._case.is_isolated and len(slots) == 1 < len(self._all):
            return Explanation(Cause.ROWS_DROPPED, f"top-k slot {int(slots[0])} adds nothing", zero)
        return Explanation(Cause.ROWS_DROPPED, f"the output is zero{self._in_rows()}", zero)

    def _scaled(self) -> Explanation:
        factor, detail = float(self._gains[self._all].nanmedian()), self._in_rows().strip()
        if not self._by_expert:
            detail = misapplied_routed_scale(self._stored, factor) or repeated_reduction(factor) or detail
        return Explanation(Cause.SCALED, detail, self._case.expected * factor, factor)

    def _expert_factors(self) -> Tensor:
        """[T], the median gain of each row's expert."""
        lead, factors = self._trial.case.lead_experts, torch.ones_like(self._gains)
        for expert in lead[self._all].unique():
            factors[lead == expert] = self._gains[lead == expert].nanmedian()
        return factors

    def _each_expert_scaled(self) -> Explanation:
        factors = self._expert_factors()
        low, high = (float(end) for end in factors[self._all].aminmax())
        detail = f"each by its own factor, from x{low:.3g} to x{high:.3g}"
        return Explanation(Cause.EXPERTS_SCALED, detail, self._case.expected * factors[self._sample, None])

    def _repeated_rows(self) -> Iterator[Explanation]:
        """As when a chunk's offset is forgotten."""
        if (start := int(self._all[0])) and len(self._all) > 2:
            prediction = self._trial.case.expected[self._sample % start]
            yield Explanation(Cause.ROWS_REPEATED, f"from row {start} on, the first {start} come again", prediction)

    def _stale(self) -> Iterator[Explanation]:
        hidden_states = self._case.call.hidden_states.float()
        for earlier in self._trial.earlier:
            rows = earlier.output.to(self._output).nan_to_num()
            if rows.shape[1] != self._output.shape[1]:
                continue
            # The same input, with the same fault as before, is not stale.
            is_same = hidden_states.sum(dim=1)[:, None] == earlier.hidden_states.to(hidden_states).sum(dim=1)
            for kept, detail in ((0, "rows of an earlier call come back"), (1, "an earlier call's rows are added")):
                own = kept * self._case.expected
                distances = torch.cdist(self._output - own, rows)
                nearest = distances if kept else distances.masked_fill(is_same, torch.inf)
                is_found = nearest.amin(dim=1, keepdim=True).isfinite()
                yield Explanation(Cause.STALE_ROWS, detail, own + rows[nearest.argmin(dim=1)] * is_found)

    def _own_routing(self) -> Iterator[Explanation]:
        """Of a kernel that takes logits. The smallest mistakes come first, since larger ones flip near-ties too."""
        call, router = self._trial.case.call, self._stored.router
        if router is None or (logits := call.router_logits) is None:
            return
        mistakes = [(Cause.ROUTER_LOW_PRECISION, detail, other, logits) for detail, other in rounded_biases(router)]
        mistakes.append((Cause.ROUTER_LOW_PRECISION, "the logits are rounded to bf16", router, logits.bfloat16()))
        mistakes += [(Cause.WRONG_ROUTING, detail, other, logits) for detail, other in mistaken_routers(router)]
        for cause, detail, other, given in mistakes:
            rerouted = Call(call.hidden_states, *other.route(given))
            if other.scale == router.scale and not self._spoils_right_rows(rerouted):  # `_scaled` names another scale
                yield Explanation(cause, detail, self._predict(rerouted[self._sample]))

    def _spoils_right_rows(self, rerouted: Call) -> bool:
        """Whether too many of the rows that this routing would make wrong are right."""
        case = self._trial.case
        right, other = (_expert_weights(call, self._tolerance.oracle.expert_count) for call in (case.call, rerouted))
        would_show = (other - right).norm(dim=1) > SURE_TO_SHOW * self._tolerance.row_limit * right.norm(dim=1)
        is_wrong = self._trial.wrong[would_show & case.rows.is_judged[case.picks]]
        return bool(is_wrong.sum() < SHARE_TO_FIT * len(is_wrong))

    def _router_weights(self) -> Iterator[Explanation]:
        call = self._case.call
        weights = call.topk_weights.float()
        variants = {
            "ignored or renormalised" if self._case.is_isolated else "renormalised": weights / weights.sum(1, True),
            "ignored": torch.ones_like(weights),
            "applied twice": weights.square(),
        }
        for how, changed in variants.items():
            prediction = self._predict(replace(call, topk_weights=changed))
            yield Explanation(Cause.ROUTER_WEIGHT_MISPLACED, f"it is {how}", prediction)
        if (oracle := self._tolerance.oracle).weight_on_input:
            prediction = self._predict(call, replace(oracle, weight_on_input=False))
            yield Explanation(Cause.ROUTER_WEIGHT_MISPLACED, "it multiplies the output, not the input", prediction)
            return
        detail = "it multiplies the expert's input, not its output"
        parts = self._predict(weight_on_input(call)).unflatten(0, weights.shape)
        yield Explanation(Cause.ROUTER_WEIGHT_MISPLACED, detail, parts.sum(dim=1))

    def _mistaken(self, mistakes: Iterable[Mistake]) -> Iterator[Explanation]:
        for cause, detail, oracle in mistakes:
            yield Explanation(cause, detail, self._predict(self._case.call, oracle))

    def _other_experts(self) -> Explanation:
        call, count = self._case.call, len(self._case)
        experts = torch.arange(self._tolerance.oracle.expert_count, device=call.topk_ids.device)
        weights = call.topk_weights.float().sum(dim=1, keepdim=True).repeat(len(experts), 1)
        each = Call(call.hidden_states.repeat(len(experts), 1), experts.repeat_interleave(count)[:, None], weights)
        outputs = self._predict(each).unflatten(0, (len(experts), count))
        used = (outputs - self._output).norm(dim=2).nan_to_num(nan=torch.inf).argmin(dim=0)
        pairs = sorted(set(zip(self._case.lead_experts.tolist(), used.tolist(), strict=True)))
        shown = [f"{asked} runs as {ran}" for asked, ran in pairs[:MAX_EXPERTS_SHOWN]]
        if len(pairs) > MAX_EXPERTS_SHOWN:
            shown.append("...")
        return Explanation(Cause.EXPERTS_SWAPPED, f"expert {', '.join(shown)}", outputs[used, torch.arange(count)])

    def _reweighted_slots(self) -> Iterator[Explanation]:
        """The right experts' outputs, summed with other weights than the router's."""
        call, whole = self._case.call, self._trial.case.call
        slots, top_k = each_slot(call), call.topk_ids.shape[1]
        parts = self._predict(replace(slots, topk_weights=torch.ones_like(slots.topk_weights)))
        parts = parts.unflatten(0, (len(call), top_k)).mT.nan_to_num(0, 0, 0)  # [rows, H, K]
        fitted, right = (torch.linalg.pinv(parts) @ self._output[:, :, None])[:, :, 0], call.topk_weights.float()

        def summed(weights: Tensor) -> Tensor:
            return (parts @ weights[:, :, None])[:, :, 0]

        kept = right * (fitted / right).nan_to_num(0, 0, 0).clamp(0, 1).round()
        yield Explanation(Cause.ROWS_DROPPED, f"some experts' shares are missing{self._in_rows()}", summed(kept))
        # The weight at place i of the call goes to the i-th slot in the order of experts.
        size = self._trial.call_size or len(whole)
        places = [ids.flatten().argsort(stable=True).argsort() for ids in whole.topk_ids.split(size)]
        in_order = [w.flatten()[place] for w, place in zip(whole.topk_weights.split(size), places, strict=True)]
        unsorted = torch.cat(in_order).view(-1, top_k).float()[self._sample]
        detail = "the rows are sorted by expert, and their weights are not"
        yield Explanation(Cause.WEIGHTS_NOT_PERMUTED, detail, summed(unsorted))
        if call.hidden_states.shape[1] >= 4 * top_k:  # or else any output could be made up of the slots
            detail = f"the right experts are summed with other weights{self._in_rows()}"
            yield Explanation(Cause.ROUTER_WEIGHT_MISPLACED, detail, summed(fitted))

    def _low_precision(self) -> Explanation | None:
        """Rounding cannot be predicted value by value, only in size: most rows are off, and by about this much."""
        tolerance, call = self._tolerance, self._case.call
        if tolerance.fit.undeclared:
            detail = f"it runs {tolerance.fit.undeclared}; if that is meant, declare `activations` on it"
            return Explanation(Cause.LOW_PRECISION, detail, self._output)
        if tolerance.fit.rounding.dtype != torch.float32 or self._trial.wrong.float().mean() < SHARE_TO_FIT:
            return None
        for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
            rounded = Rounding(dtype).simulate(tolerance.oracle, call, tolerance.random)
            noise = tolerance.metric.errors(rounded - self._case.expected, self._case.size)
            if 1 / 6 < (self._trial.errors[self._sample] / noise).median() < 1.3:
                return Explanation(Cause.LOW_PRECISION, f"the error has the size of rounding to {name}", rounded)
        return None

    def _in_rows(self) -> str:
        """Nothing, if all rows are wrong or the wrong ones are those of some experts."""
        rows, count = self._all.tolist(), len(self._trial.case)
        if self._by_expert or self._trial.call_size or len(rows) > 0.95 * count and rows[0] < 2:
            return ""
        if len(rows) > 1 and len(rows) > 0.9 * (count - rows[0]):
            return f" from row {rows[0]} on"
        return f" in rows {short_ranges(rows)} of {count}" if len(rows) > 1 else f" in row {rows[0]} of {count}"

    def _whereabouts(self) -> str:
        """The wrong rows, their columns, and the experts that all of them use."""
        trial, case = self._trial, self._trial.case[self._all]
        shares = relative((trial.output[self._all] - case.expected).abs(), case.size[:, None]).mean(dim=0)
        shares = shares * self._tolerance.metric.column_weights
        columns = (shares > shares.max() / 4).nonzero()[:, 0]
        if trial.is_systematic and not self._by_expert:
            steady = steadily_wrong_columns(self._tolerance, trial)
            columns = steady if len(steady) else columns
        where = f"columns {short_ranges(columns.tolist())} are"
        if len(columns) == 1:
            where = f"column {int(columns[0])} is"
        elif len(columns) > 0.6 * len(shares):
            where = "all columns are"
        used = case.call.topk_ids.where(case.call.topk_weights != 0, -1)
        common = [e for e in used[0].unique().tolist() if e >= 0 and (used == e).any(dim=1).all()]
        experts = f", which all use expert {short_ranges(common)}" if common and self._in_rows() else ""
        if not (self._by_expert or experts):
            experts = ", whatever the expert"
        return f"no known mistake fits; {where} wrong{self._in_rows() or ' in every row'}{experts}"


def _expert_weights(call: Call, expert_count: int) -> Tensor:
    """[T, E]"""
    weights = call.topk_weights.float()
    return weights.new_zeros(len(call), expert_count).scatter(1, call.topk_ids.long(), weights)
