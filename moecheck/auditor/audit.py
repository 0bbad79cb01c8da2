"""The audit's plan: which layer gets which calls, and what that leaves out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from moecheck.auditor import calls, judge
from moecheck.auditor.block import BlockAudit, clearly_routed
from moecheck.auditor.coverage import Claim, Gap, Part
from moecheck.auditor.diagnosis import Diagnosis, explain_loss
from moecheck.auditor.experts import ExpertsAudit, Test, cheap_tests, costly_tests, of_size
from moecheck.auditor.fitting import Fit
from moecheck.auditor.model import StoredLayer
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.placement import Placement
from moecheck.auditor.protocol import EngineLayer, LayerSpec, OutOfMemory
from moecheck.auditor.report import AuditOptions, AuditReport, Deviation, add_once, short_ranges
from moecheck.auditor.routers import Router
from moecheck.auditor.routing import audit_router, held_router, route
from moecheck.auditor.systematic import Survey
from moecheck.auditor.trial import Bench, Caller, Trial
from moecheck.auditor.weights import check_finite, check_input_scales, compare_weights
from moecheck.causes import Cause

MAX_ROUTER_COUNT = 1031  # the block's output shows the routing of larger calls
MORE_ROUTER_ROWS = 4096
CHOICE_COUNTS = (1, 4, 16, 64, 256)  # and the largest. Each runs the whole kernel, whose outputs cover the other sizes
ROWS_FOR_THE_LIMIT = 7


class Auditor:
    def __init__(self, layers: Sequence[EngineLayer], options: AuditOptions) -> None:
        spec = layers[0].spec
        self._layers, self.report = layers, AuditReport()
        self._options = options = self._within_limit(options, spec.max_tokens)
        self._counts = calls.token_counts(spec.top_k, options.max_tokens, spec.max_tokens)
        self._costly = costly_tests(self._counts)
        self._is_round_robin = calls.is_round_robin(spec.device, len(layers))
        self._caller = Caller(self.report.coverage)
        self._diagnosis = Diagnosis(self.report, self._counts)
        self._fit: Fit | None = None
        self._failed_tests: list[Test] = []  # those that only some layers get, and which then go to all
        self._passed: dict[int, list[Test]] = {}  # by position, for the layers with no deviation
        self._poisoned: list[Deviation] = []

    def run(self) -> Iterator[list[Deviation]]:
        """Yields each layer's deviations. The report can be judged at each of them, and is whole at the end."""
        for position, layer in enumerate(self._layers):
            with torch.no_grad(), layer.opened() as stored:
                deviations = _of_model(layer.spec, self.audit_layer(position, stored))
            self.report.deviations += deviations
            yield deviations
        with torch.no_grad():
            self._revisit()
        self.report.deviations = sorted(self.report.deviations, key=lambda found: found.layer) or self._poisoned

    def audit_layer(self, position: int, stored: StoredLayer) -> list[Deviation]:
        layer, coverage = self._layers[position], self.report.coverage
        spec = layer.spec
        add_once(self.report.notes, *stored.notes)
        self.report.gaps += [replace(gap, layers=[spec.number]) for gap in stored.gaps]
        coverage.layers += 1
        coverage.experts += spec.expert_count
        stored = read_once(stored, spec)
        if not_finite := list(check_finite(spec.number, stored, spec.expert_count)):
            return not_finite
        weights, stored = self._audit_weights(layer, stored)
        experts = ExpertsAudit(layer, stored, self._caller, self._options, self._fit)
        tests = self._tests_for(position, stored)
        kernel = _not_due_to(weights, self._audit_experts(experts, tests), spec)
        router, routing = self._audit_router(position, experts)
        if spec.shows_choice:  # one mistake shows both in the kernel's choice and in its output
            routing = [found for found in routing if found.cause not in {other.cause for other in kernel}]
        deviations = weights + kernel + routing or self._audit_block(experts, router, tests)
        if not deviations:
            self._passed[position] = tests
        add_once(coverage.kernels, *layer.kernels())
        if not self._poisoned and not all(real.call.hidden_states.isfinite().all() for real in layer.real_calls()):
            detail = "its inputs hold NaN or infinity already, so the fault is before the experts"
            self._poisoned = [Deviation(spec.number, "inputs", Cause.NON_FINITE, detail)]
        return deviations

    def _revisit(self) -> None:
        """Gives the earlier layers those calls that failed in a later one."""
        for position, passed in self._passed.items():
            if not (tests := [test for test in self._failed_tests if test not in passed]):
                continue
            layer = self._layers[position]
            with layer.opened() as stored:
                _, stored = self._audit_weights(layer, read_once(stored, layer.spec))
                experts = ExpertsAudit(layer, stored, self._caller, self._options, self._fit)
                deviations = self._run_on_experts(experts, tests)
                if not deviations and (block := self._open_block(experts, self._audit_router(position, experts)[0])):
                    deviations = self._run_on_block(block, tests)
                self.report.deviations += _of_model(layer.spec, deviations)

    def _within_limit(self, options: AuditOptions, limit: int | None) -> AuditOptions:
        if limit is None:
            return options
        if too_many := [count for count in options.tokens if count > limit]:
            reason = f"the engine takes {limit:,} tokens in a call"
            self.report.gaps.append(Gap("experts", reason, is_known=True, token_counts=too_many))
        tokens = tuple(count for count in options.tokens if count <= limit)
        return replace(options, tokens=tokens, max_tokens=min(options.max_tokens or limit, limit))

    def _tests_for(self, position: int, stored: StoredLayer) -> list[Test]:
        layer, options = self._layers[position], self._options
        spec, largest = layer.spec, options.max_tokens or torch.inf
        own_counts = sorted({*options.tokens, *(min(edge, options.max_tokens or edge) for edge in calls.edges(spec))})
        shared_out = self._costly
        if self._is_round_robin:
            shared_out = self._costly[position :: len(self._layers)]
            reason = "on a CPU each size over 4 tokens goes to one layer; `moecheck audit --tokens` sends it to all"
            self._gap(spec, "experts", reason)
        shared_out = [test for test in shared_out if not (test.is_ordinary and test.tokens in own_counts)]
        tests = cheap_tests(layer, stored, options, own_counts) + self._failed_tests
        tests += [test for test in shared_out if test not in tests]
        if position == 0 and (longest := calls.longest_call(spec)):
            tests.append(replace(of_size(longest), is_ordinary=False))
        tests = [test for test in tests if test.tokens <= largest or test.tokens in options.tokens]
        self._diagnosis.token_counts = sorted({*self._counts, *own_counts})
        return tests

    def _audit_weights(self, layer: EngineLayer, stored: StoredLayer) -> tuple[list[Deviation], StoredLayer]:
        """Where the weights are wrong, the kernel is judged on them as they are, so that each fault is named once."""
        number = layer.spec.number
        deviations: list[Deviation] = []
        if stored.input_peaks is not None:
            deviations += check_input_scales(number, stored.input_peaks)
        if (loaded := layer.loaded_experts()) is None:
            self._gap(layer.spec, "weights", "the engine has repacked them or keeps them, and only their outputs show")
        elif differences := list(compare_weights(number, stored, loaded)):
            deviations += differences
            stored = stored if layer.spec.packed else replace(stored, read_expert=loaded.__getitem__)
        return deviations, stored

    def _audit_experts(self, experts: ExpertsAudit, tests: Sequence[Test]) -> list[Deviation]:
        bench, maker, fit = experts.bench, experts.maker, experts.bench.tolerance.fit
        self._note_fit(bench)
        if judge.has_wrong_scales(fit):
            return [explain_loss(bench)]
        survey, deviations = self._survey_replicas(experts)
        if deviations:
            return deviations
        failure = next((trial for trial in experts.real_trials() if trial.failed), None)
        failure = failure or experts.one_token_trial(survey.first.case, not self._is_round_robin)
        if failure.failed:
            return self._diagnosis.explain(bench, maker, failure)
        if judge.loses_too_much(fit):
            return [explain_loss(bench)]
        if deviations := self._run_on_experts(experts, tests):
            return deviations
        if judge.loses_too_little(fit):
            return [explain_loss(bench)]
        self._claim_experts(experts, survey)
        return []

    def _survey_replicas(self, experts: ExpertsAudit, enough_gain: float = 0.0) -> tuple[Survey, list[Deviation]]:
        """Each expert alone, in each of its replicas. The survey is the first replica's, with the weakest claim."""
        placement = experts.bench.layer.placement() or Placement()
        surveys: list[Survey] = []
        deviations: list[Deviation] = []
        for replica in range(placement.replicas):
            with placement.calling(replica):
                surveys.append(survey := experts.survey(enough_gain))
                found = self._diagnosis.explain(experts.bench, experts.maker, survey.failure) if survey.failure else []
            if not deviations:
                deviations = found
            else:  # an expert with fewer replicas has been called again
                deviations += [each for each in found if any(placement.count(e) > replica for e in each.experts)]
        return replace(surveys[0], smallest_gain=max(survey.smallest_gain for survey in surveys)), deviations

    def _note_fit(self, bench: Bench) -> None:
        coverage, self._fit = self.report.coverage, bench.tolerance.fit
        add_once(coverage.parts, "experts")
        add_once(coverage.rounding, str(self._fit))
        coverage.limit = max(coverage.limit, bench.tolerance.floors.row)

    def _claim_experts(self, experts: ExpertsAudit, survey: Survey) -> None:
        spec, coverage = experts.bench.layer.spec, self.report.coverage
        if survey.unreached:
            coverage.experts -= len(survey.unreached)
            reason = f"no call reached experts {short_ranges(survey.unreached)}"
            self._gap(spec, "experts", reason, is_known=spec.takes_logits)  # a router's bias can keep an expert out
        claim = self._claim(experts.bench, experts.maker, survey.smallest_gain)
        coverage.row_limit, coverage.smallest_gain = claim.row_limit, claim.smallest_gain

    def _run_on_experts(self, experts: ExpertsAudit, tests: Sequence[Test]) -> list[Deviation]:
        bench, maker = experts.bench, experts.maker
        for test in tests:
            trial = self._try(bench, test, partial(experts.run, test))
            if trial is None or not trial.failed:
                continue
            if experts.may_be_clipped_rightly(trial):
                reason = "large inputs are clipped, and by no known use of the checkpoint's static scales"
                self._gap(bench.layer.spec, "experts", reason, is_known=False)
                continue
            self._share_out(test)
            return self._diagnosis.explain(bench, maker, trial)
        return []

    def _audit_router(self, position: int, experts: ExpertsAudit) -> tuple[Router | None, list[Deviation]]:
        """Also gives the router as the engine may rightly hold it."""
        layer, stored = experts.bench.layer, experts.maker.stored
        if (router := stored.router) is None:
            self._unless_stated(layer.spec, stored, "router", "the oracle does not know it")
            return None, []
        rows = experts.maker.router_rows(0 if self._is_round_robin else MORE_ROUTER_ROWS)
        counts = self._router_counts(position, len(rows))
        if not (by_rank := route(layer, rows, counts)):
            is_seen_in_block = stored.block is not None
            reason = "the kernel did not write out its experts, and only the outputs show them"
            self._gap(layer.spec, "router", reason, is_whole=not is_seen_in_block)
            return router, []
        add_once(self.report.coverage.parts, "router")
        self.report.coverage.claim("router", Claim(counts, max(counts)))
        if stored.is_cast or router.dtype != torch.float32:
            router = held_router(router, layer.spec.dtype, by_rank[0])
        return router, audit_router(layer, router, by_rank, counts)

    def _router_counts(self, position: int, row_count: int) -> list[int]:
        asked_for = self._options.tokens
        counts = [count for count in self._counts if count <= MAX_ROUTER_COUNT]
        if self._is_round_robin:
            every_row = min(row_count, self._options.max_tokens or row_count)
            counts = sorted(
                {*calls.DECODE_COUNTS, min(64, every_row), every_row, *counts[position :: len(self._layers)]}
            )
        if self._layers[position].spec.shows_choice:
            counts = [count for count in counts if count in (*CHOICE_COUNTS, counts[-1])]
        return sorted({*counts, *asked_for})

    def _audit_block(self, experts: ExpertsAudit, router: Router | None, tests: Sequence[Test]) -> list[Deviation]:
        if (block := self._open_block(experts, router)) is None:
            return []
        stored = block.maker.stored.block
        shared = ["shared expert"] if block.maker.pool.shared is not None else []
        around = ["norms and projections"] if stored and stored.has_transforms else []
        add_once(self.report.coverage.parts, "router", "routed scale", *shared, *around)
        if deviations := self._run_on_block(block, tests) or block.check_terms() or self._past_clamp(block):
            return deviations
        self._claim(block.bench, block.maker, block.smallest_gain)
        return []

    def _past_clamp(self, block: BlockAudit) -> list[Deviation]:
        spec, stored = block.bench.layer.spec, block.maker.stored
        if not (stored.block and stored.block.shared and stored.block.shared.activation.saturates):
            return []
        if stored.input_peaks is not None:
            self._gap(spec, "block", "rows that reach the shared expert's clamp would be clipped by static scales")
            return []
        trial = block.run_past_clamp()
        if not trial.case.is_usable.any():
            self._gap(spec, "block", "every row that reaches the shared expert's clamp is a near-tie in the router")
        return [block.explain(trial)] if trial.failed else []

    def _open_block(self, experts: ExpertsAudit, router: Router | None) -> BlockAudit | None:
        spec, stored = experts.bench.layer.spec, experts.maker.stored
        if router is None or stored.block is None:
            unknown = "its router" if router is None else "what it adds to the routed experts"
            self._unless_stated(spec, stored, "block", f"the oracle does not know {unknown}")
            return None
        if not len(call := clearly_routed(experts.maker, router)):
            self._gap(spec, "block", "every row is a near-tie in the router", is_known=False, is_whole=True)
            return None
        return BlockAudit(experts.bench, experts.maker, router, stored.block, call)

    def _run_on_block(self, block: BlockAudit, tests: Sequence[Test]) -> list[Deviation]:
        by_size = {test.tokens: test for test in tests if test.is_ordinary}
        for tokens, test in by_size.items():
            trial = self._try(block.bench, test, partial(block.run, tokens))
            if trial and trial.failed:
                self._share_out(test)
                return [self._diagnosis.timed(block.bench, block.maker, trial, block.explain(trial))]
        return []

    def _try(self, bench: Bench, test: Test, run: Callable[[], Trial]) -> Trial | None:
        """None, with a gap, if memory ran out."""
        spec = bench.layer.spec
        try:
            return run()
        except OutOfMemory:
            reason = "the kernel ran out of memory"
        except torch.OutOfMemoryError:
            reason = "the oracle ran out of memory"
        is_due = judge.must_fit_in_memory(test.tokens, spec, self._options.tokens)
        if is_due:
            reason += "; free some, or set audit.max_tokens in the recipe"
        self.report.gaps.append(Gap(bench.part, reason, not is_due, layers=[spec.number], token_counts=[test.tokens]))
        return None

    def _share_out(self, test: Test) -> None:
        is_for_some_layers = test.tokens > max(self._counts) or (self._is_round_robin and test in self._costly)
        if is_for_some_layers and test not in self._failed_tests:
            self._failed_tests.append(test)

    def _claim(self, bench: Bench, maker: calls.CallMaker, smallest_gain: float) -> Claim:
        """Adds a layer's pass to the claim of its part, and returns that."""
        sample = maker.draw(ROWS_FOR_THE_LIMIT)
        row_limit = bench.tolerance.typical_limit(sample)
        if not sample.is_usable.any():
            self._gap(bench.layer.spec, bench.part, "the oracle has no finite answer for any row", is_known=False)
        elif judge.is_blind(row_limit):
            reason = f"rounding alone may change a typical row wholly, with {bench.tolerance.fit}"
            self._gap(bench.layer.spec, bench.part, reason, is_known=False)
        sizes = sorted(bench.judged_sizes)
        self.report.coverage.claim(bench.part, Claim(sizes, max(sizes, default=0), row_limit, smallest_gain))
        return self.report.coverage.claims[bench.part]

    def _unless_stated(self, spec: LayerSpec, stored: StoredLayer, part: Part, reason: str) -> None:
        """A gap of the whole part, if the layer has given no better reason."""
        if not any(gap.part == part and gap.is_whole for gap in stored.gaps):
            self._gap(spec, part, reason, is_whole=True)

    def _gap(self, spec: LayerSpec, part: Part, reason: str, is_known: bool = True, is_whole: bool = False) -> None:
        self.report.gaps.append(Gap(part, reason, is_known, is_whole, [spec.number]))


def audit(layers: Sequence[EngineLayer], options: AuditOptions) -> AuditReport:
    auditor = Auditor(layers, options)
    for _ in auditor.run():
        pass
    return auditor.report


def read_once(stored: StoredLayer, spec: LayerSpec) -> StoredLayer:
    return replace(stored, read_expert=Oracle.of(stored, spec.expert_count).read_expert)


def _of_model(spec: LayerSpec, deviations: list[Deviation]) -> list[Deviation]:
    return [replace(deviation, is_drafter=spec.is_drafter) for deviation in deviations]


def _not_due_to(weights: Sequence[Deviation], kernel: list[Deviation], spec: LayerSpec) -> list[Deviation]:
    """The kernel's deviations, less those that any kernel would have with these weights."""
    causes = {found.cause for found in weights}
    if spec.activations and Cause.BAD_INPUT_SCALE in causes:
        return []
    return [found for found in kernel if not (found.cause == Cause.NON_FINITE and found.cause in causes)]
