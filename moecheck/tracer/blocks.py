"""One MoE block's traced rows, under the audit's oracle, limits and explanations.

A block is a function of one row, however many ranks, replicas of experts, streams or graphs computed it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.auditor.block import MAX_LEFT_BY_FACTORS, ROWS_FOR_TERMS, block_tolerance, explain_by_factors
from moecheck.auditor.experts import calibrate
from moecheck.auditor.explanations import WrongRows
from moecheck.auditor.judge import judge_rows, term_floor
from moecheck.auditor.oracle import Oracle, shared_output
from moecheck.auditor.protocol import Call
from moecheck.auditor.report import AuditOptions, Deviation
from moecheck.auditor.rounding import Random
from moecheck.auditor.routers import Router
from moecheck.auditor.settling import is_nearer, nearest_conversion
from moecheck.auditor.tolerance import Case, Metric
from moecheck.auditor.trial import Trial
from moecheck.causes import Cause
from moecheck.tracer import conditions, judge
from moecheck.tracer.judge import Judged, Population
from moecheck.tracer.protocol import TracedLayer
from moecheck.tracer.recording import NO_TOKEN, Recording, RowFacts, Tapped

SAMPLE_ROWS = 64
ROWS_FOR_THE_LIMIT = 7
ROWS_AT_ONCE = 8192
MAX_EXPERTS_APART = 4


class BlockTrace:
    """`routed` and `shared` are the server's, as the model adds them. They are [N, H] on the oracle's device."""

    def __init__(
        self, layer: TracedLayer, tapped: Tapped, recording: Recording, seed: int, conversion: str | None = None
    ) -> None:
        """`conversion` is that of the weights at load. None: the one that fits best, which reads them once for each."""
        spec, stored = layer.spec, layer.stored
        assert stored.router and stored.block and tapped.output is not None
        self._spec, self._block = spec, stored.block
        self._random = Random(seed * 1009 + spec.number, spec.device)
        # How fine a router's logits must be is for the audit, which sees its choice.
        self._router = replace(stored.router, coarser_logits=spec.dtype)
        self._inputs = tapped.input.to(spec.device)
        self._is_usable = tapped.is_present.to(spec.device) & self._inputs.isfinite().all(dim=1)
        router = self._router
        if router.token_table is not None:
            tokens = recording.tokens.to(spec.device)
            self._is_usable &= (tokens != NO_TOKEN) & router.has_distinct_experts()[tokens]
            router = router.for_tokens(tokens)
        self._call, self._other_ids, self._is_clear = _route(router, self._inputs.nan_to_num(0, 0, 0))
        self._either_ids = torch.cat([self._call.topk_ids, self._other_ids[:, -1:]], dim=1).cpu()
        self.routed = tapped.output.to(spec.device, torch.float32, copy=True)
        self.shared = None if tapped.shared is None else tapped.shared.to(spec.device, torch.float32)
        self._has_own_shared = self.shared is not None
        self._stored = replace(stored, router=self._router)
        sample = self._sample()
        self._reassemble(sample)
        if conversion is None or conversion not in layer.readers:
            conversion = self._nearest_conversion(layer, sample)
        self.conversion = conversion
        self._stored = replace(self._stored, read_expert=layer.readers[self.conversion][0])
        self._calibrate(sample)

    @property
    def topk_ids(self) -> Tensor:
        return self._call.topk_ids.cpu()

    def judge(self, population: Population) -> Judged:
        places = torch.arange(len(self._inputs), device=self._spec.device).split(ROWS_AT_ONCE)
        errors, limits, is_judged, is_suspect, offsets = (
            torch.cat(parts).cpu() for parts in zip(*map(self._judge_rows, places), strict=True)
        )
        wrong = judge.past_limits(errors, limits, is_suspect, population)
        floors = torch.full_like(errors, term_floor(self._tolerance))
        for of_term in offsets.T:
            wrong |= judge.steadily_off(of_term, floors, is_judged, population)
        return Judged(errors, limits, is_judged, wrong)

    def smallest_factor(self, judged: Judged) -> float:
        """On the block's output, less 1, that `judge` would have seen."""
        return judge.smallest_factor(torch.full_like(judged.errors, term_floor(self._tolerance)), judged.is_judged)

    def explain(self, judged: Judged, facts: RowFacts) -> list[tuple[Deviation, Judged]]:
        """Each with the rows that it is about."""
        topk_ids, wrong = self.topk_ids, judged.wrong
        # A wrong row may fit neither side of its near-tie.
        candidates = conditions.of_experts(self._either_ids, wrong, judged.is_judged, self._spec.expert_count)
        found = conditions.separating(facts, wrong, judged.is_judged, candidates)
        experts = [expert for condition in found for expert in condition.experts]
        if not experts:
            return [(self._explain_block(wrong), judged)]
        uses = (topk_ids[:, :, None] == torch.tensor(experts)).any(dim=1)
        explained = []
        for group in [[expert] for expert in experts] if len(experts) <= MAX_EXPERTS_APART else [experts]:
            own = torch.isin(topk_ids, torch.tensor(group)).any(dim=1)
            alone = wrong & own & (uses.sum(dim=1) == 1)
            deviation = self._explain_experts(group, next(rows for rows in (alone, wrong & own, wrong) if rows.any()))
            own = torch.isin(self._either_ids, torch.tensor(group)).any(dim=1)
            explained.append((deviation, replace(judged, is_judged=judged.is_judged & own, wrong=wrong & own)))
        return explained

    def _sample(self) -> Tensor:
        """Clearly routed rows, as far as there are any."""
        is_finite = self._is_usable & self.routed.isfinite().all(dim=1)
        is_plain = is_finite & self._is_clear & (self._other_ids == self._call.topk_ids).all(dim=1)
        rows = next((mask for mask in (is_plain, is_finite) if mask.any()), ~is_finite).nonzero()[:, 0]
        return rows[self._random.picks(len(rows), SAMPLE_ROWS)]

    def _reassemble(self, sample: Tensor) -> None:
        """The routed scale and the shared expert may lie outside the tap. The next link then shows that they came."""
        call, scale = self._call[sample], self._router.scale
        if self._block.shared is None and scale == 1:
            return
        routed, squares = Oracle.of(self._stored, self._spec.expert_count)(call)
        shared = torch.zeros_like(routed)
        if self._block.shared and self.shared is None:
            self.shared = torch.cat([shared_output(self._block.shared, x) for x in self._inputs.split(ROWS_AT_ONCE)])
            shared = self.shared[sample]
        offsets, _ = Metric(squares).term_offsets(torch.stack([routed, shared], dim=2), self.routed[sample])
        routed_gain, shared_gain = offsets.median(dim=0).values.tolist()
        if self.shared is not None and shared_gain > 0.5:
            self.routed -= self.shared
        if not is_nearer(routed_gain * scale, scale):
            self.routed *= scale

    def _nearest_conversion(self, layer: TracedLayer, sample: Tensor) -> str:
        if len(layer.readers) == 1:
            return next(iter(layer.readers))
        return nearest_conversion(self._spec, self._stored, layer.readers, self._call[sample], self.routed[sample])[0]

    def _calibrate(self, sample: Tensor) -> None:
        call, output = self._call[sample], self.routed[sample]
        inner = calibrate(self._spec, self._stored, call, lambda: output, AuditOptions(), None, self._random)
        self.rounding = str(inner.fit)
        if inner.fit.rounding.activations and inner.fit.is_modelled:
            # Steps of other sizes may run other kernels, with other scales. So only the size of the noise is used.
            inner = replace(inner, fit=replace(inner.fit, share_left=None))
        self._tolerance, rows = block_tolerance(inner, self._stored, self._router, self._block, call)
        self._inner = replace(inner, fit=self._tolerance.fit)
        typical = Case(rows, torch.arange(ROWS_FOR_THE_LIMIT, device=sample.device))
        self._typical_limit = self._tolerance.typical_limit(typical)

    def _judge_rows(self, places: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Errors, limits, which rows can be judged, which are suspects, and how far each term moves a row [n, 2]."""
        tolerance, output = self._tolerance, self._output(places)
        self._break_ties(places)
        is_broken = ~output.isfinite().all(dim=1)
        rows = tolerance.rows(self._call[places], self._is_usable[places] & (self._is_clear[places] | is_broken))
        case = Case(rows, torch.arange(len(places), device=places.device))
        errors, is_suspect = judge_rows(tolerance, case, output)
        # Once some rows are surely wrong, the audit's judge measures no more limits.
        is_measured = ~rows.row_limit.isnan()
        limits = rows.row_limit.clamp(min=tolerance.row_limit).where(is_measured, self._typical_limit)
        is_suspect &= is_measured | (errors > limits)
        offsets, shares = tolerance.metric.term_offsets(case.terms, output - case.expected)
        return errors, limits, rows.is_judged, is_suspect, offsets * shares

    def _break_ties(self, places: Tensor) -> None:
        """Of two experts that are as good as each other, a row gets the one that fits the server's output."""
        places = places[(self._other_ids[places] != self._call.topk_ids[places]).any(dim=1)]
        if not len(places):
            return
        call, logits = self._call[places], self._router.logits(self._call.hidden_states[places])
        other_ids = self._other_ids[places]
        other = Call(call.hidden_states, other_ids, self._router.weights(logits, other_ids))
        left = (self._inner.oracle(each)[0] - self.routed[places] for each in (call, other))
        usual_error, other_error = map(self._inner.metric.norm, left)
        is_other = other_error < usual_error
        self._call.topk_ids[places[is_other]] = other.topk_ids[is_other]
        self._call.topk_weights[places[is_other]] = other.topk_weights[is_other]

    def _output(self, places: Tensor) -> Tensor:
        return self.routed[places] if self.shared is None else self.routed[places] + self.shared[places]

    def _explain_block(self, wrong: Tensor) -> Deviation:
        number, metric = self._spec.number, self._tolerance.metric
        places = self._some(wrong)
        call, output = self._call[places], self._output(places)
        case = Case(self._tolerance.rows(call), torch.arange(len(places), device=places.device))
        if self.shared is not None and output.isfinite().all():
            difference = output - case.expected
            by_factors = explain_by_factors(metric, self._stored, case.terms, difference)
            if by_factors and by_factors[0] == Cause.SHARED_EXPERT:
                return Deviation(number, "block", *by_factors)
            of_routed = metric.norm(self.routed[places] - case.terms[:, :, 0]).median()
            if self._has_own_shared and of_routed < MAX_LEFT_BY_FACTORS * metric.norm(difference).median():
                return Deviation(number, "block", Cause.SHARED_EXPERT, "the routed experts' output is right")
        call = replace(call, router_logits=self._router.logits(call.hidden_states))
        return self._explained(call, self.routed[places], case.size, [])

    def _explain_experts(self, experts: list[int], wrong: Tensor) -> Deviation:
        """On what is left of each row without its other experts."""
        places = self._some(wrong)
        call = self._call[places]
        is_own = torch.isin(call.topk_ids, call.topk_ids.new_tensor(experts))
        of_others, _ = self._inner.oracle(replace(call, topk_weights=call.topk_weights * ~is_own))
        own = replace(call, topk_weights=call.topk_weights * is_own)
        return self._explained(own, self.routed[places] - of_others, self._tolerance.rows(call).size, experts)

    def _explained(self, call: Call, output: Tensor, size: Tensor, experts: list[int]) -> Deviation:
        """`size` is that of the block's whole rows, whose noise the output has."""
        case = Case(replace(self._inner.rows(call), size=size), torch.arange(len(call), device=size.device))
        every_row = torch.ones_like(size, dtype=torch.bool)
        trial = Trial(case, output, self._inner.errors(case, output)[0], every_row, call_size=1)
        found = WrongRows(self._inner, self._stored, trial, every_row, by_expert=bool(experts)).explanation()
        detail = (
            "no known mistake fits the routed experts' output" if found.cause == Cause.UNEXPLAINED else found.detail
        )
        return Deviation(self._spec.number, "kernel", found.cause, detail, factor=found.factor, experts=experts)

    def _some(self, rows: Tensor) -> Tensor:
        places = rows.nonzero()[:, 0].to(self._spec.device)
        return places[self._random.picks(len(places), min(len(places), ROWS_FOR_TERMS))]


def _route(router: Router, hidden_states: Tensor) -> tuple[Call, Tensor, Tensor]:
    """The routing; another, where the last expert and the next are a near-tie; and the rows that have no third."""
    logits, top_k = router.logits(hidden_states), router.top_k
    error = judge.ROUTER_ERROR_FACTOR * router.logit_error(hidden_states)
    topk_ids, topk_weights = router.route(logits)
    call, is_sure = Call(hidden_states, topk_ids, topk_weights), router.must_choose(logits, error, topk_ids, topk_ids)
    if top_k == logits.shape[1]:
        return call, topk_ids.clone(), is_sure
    with_next, _ = replace(router, top_k=top_k + 1).route(logits)
    is_tie = ~is_sure & router.must_choose(logits, error, with_next, with_next)
    is_tie &= (with_next[:, :top_k] == topk_ids).all(dim=1)
    if top_k > 1:
        is_tie &= router.must_choose(logits, error, topk_ids, topk_ids[:, :-1])
    other_ids = torch.cat([topk_ids[:, :-1], with_next[:, -1:]], dim=1)
    return call, other_ids.where(is_tie[:, None], topk_ids), is_sure | is_tie
