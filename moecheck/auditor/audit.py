"""The audit's plan: which layer gets which calls, and what is said of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from moecheck.auditor.block import audit_block, audit_router, held_router, route
from moecheck.auditor.calls import engines_edges, is_round_robin, token_counts
from moecheck.auditor.diagnosis import Diagnosis
from moecheck.auditor.experts import ExpertsAudit, Test, cheap_tests, costly_tests
from moecheck.auditor.fitting import Fit
from moecheck.auditor.model import StoredLayer
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.protocol import EngineLayer
from moecheck.auditor.report import AuditOptions, AuditReport, Deviation, add_once, short_ranges
from moecheck.auditor.routers import Router
from moecheck.auditor.systematic import survey_experts
from moecheck.auditor.trial import Caller, Trial
from moecheck.auditor.weights import check_input_scales, compare_weights
from moecheck.causes import Cause

MAX_ROUTER_COUNT, MORE_ROUTER_ROWS = 1031, 4096
CHOICE_COUNTS = (1, 4, 16, 64, 256)  # and the largest. Each runs the whole kernel, whose outputs cover the other sizes
ROWS_FOR_THE_LIMIT = 7


@torch.no_grad()
def audit(
    layers: Sequence[EngineLayer], options: AuditOptions, after_layer: Callable[[list[Deviation]], None]
) -> AuditReport:
    """`after_layer` is given each layer's deviations as soon as it is done."""
    auditor = Auditor(layers, options)
    for position, layer in enumerate(layers):
        with layer.opened() as stored:
            deviations = auditor.audit_layer(position, stored)
        after_layer(deviations)
    auditor.revisit()
    return auditor.finished_report()


class Auditor:
    def __init__(self, layers: Sequence[EngineLayer], options: AuditOptions) -> None:
        spec = layers[0].spec
        self._layers, self._report = layers, AuditReport()
        self._options = options = self._within_limit(options, spec.max_tokens)
        self._counts = token_counts(spec.top_k, options.tokens, options.max_tokens, engines_edges(spec))
        self._costly = costly_tests(self._counts)
        self._is_round_robin = is_round_robin(spec.device, len(layers))
        self._caller, self._diagnosis = Caller(self._report.coverage), Diagnosis(self._report, self._counts)
        self._fit: Fit | None = None
        self._failed_tests: list[Test] = []  # round-robin ones, which then go to every layer
        self._passed: dict[int, list[Test]] = {}  # by position, for the layers whose experts have not failed
        self._poisoned: list[Deviation] = []

    def audit_layer(self, position: int, stored: StoredLayer) -> list[Deviation]:
        layer, report = self._layers[position], self._report
        add_once(report.notes, *stored.notes)
        weights, stored = self._audit_weights(layer, stored)
        experts = ExpertsAudit(layer, stored, self._caller, self._options, self._fit)
        kernel = self._audit_experts(position, experts)
        # Infinite weights make any kernel's output NaN.
        if any(found.cause == Cause.NON_FINITE for found in weights):
            kernel = [found for found in kernel if found.cause != Cause.NON_FINITE]
        # A kernel that follows unusable input scales is right to be wrong.
        if layer.spec.activations and any(found.cause == Cause.BAD_INPUT_SCALE for found in weights):
            kernel = []
        block = self._audit_block(position, experts, bool(weights or kernel))
        if layer.spec.shows_choice:  # one mistake shows both in the kernel's choice and in its output
            block = [found for found in block if found.cause not in {other.cause for other in kernel}]
        deviations = weights + kernel + block
        report.deviations += deviations
        self._note_coverage(layer, experts)
        if not self._poisoned and not all(real.call.hidden_states.isfinite().all() for real in layer.real_calls()):
            detail = "its inputs hold NaN or infinity already, so the fault is before the experts"
            self._poisoned = [Deviation(layer.spec.number, "inputs", Cause.NON_FINITE, detail)]
        return deviations

    def revisit(self) -> None:
        """Gives the earlier layers those calls that failed in a later one."""
        for position, passed in list(self._passed.items()):
            if tests := [test for test in self._failed_tests if test not in passed]:
                layer = self._layers[position]
                with layer.opened() as stored:
                    _, stored = self._audit_weights(layer, stored)
                    experts = ExpertsAudit(layer, stored, self._caller, self._options, self._fit)
                    self._report.deviations += self._explain(experts, self._first_failure(experts, tests))

    def finished_report(self) -> AuditReport:
        report = self._report
        report.deviations = sorted(report.deviations, key=lambda found: found.layer) or self._poisoned
        if self._is_round_robin:
            report.note(
                "On a CPU, each size over 4 tokens goes to one layer; `moecheck audit --tokens` sends it to all."
            )
        return report

    def _within_limit(self, options: AuditOptions, limit: int | None) -> AuditOptions:
        if limit is None:
            return options
        if too_many := [count for count in options.tokens if count > limit]:
            self._report.note(f"The engine takes {limit:,} tokens in a call, so {short_ranges(too_many)}: not checked.")
        tokens = tuple(count for count in options.tokens if count <= limit)
        return replace(options, tokens=tokens, max_tokens=min(options.max_tokens or limit, limit))

    def _audit_weights(self, layer: EngineLayer, stored: StoredLayer) -> tuple[list[Deviation], StoredLayer]:
        """Where the weights are wrong, the kernel is judged on them as they are, so that each fault is named once."""
        number = layer.spec.number
        stored = replace(stored, read_expert=Oracle.of(stored, layer.spec.expert_count).read_expert)  # read each once
        deviations: list[Deviation] = []
        if stored.input_peaks is not None:
            deviations += check_input_scales(number, stored.input_peaks)
        if (loaded := layer.loaded_experts()) is None:
            self._report.note("The loaded weights are repacked or unreadable: they are checked by their outputs.")
        elif differences := list(compare_weights(number, stored, loaded)):
            deviations += differences
            stored = stored if layer.spec.packed else replace(stored, read_expert=loaded.__getitem__)
        return deviations, stored

    def _audit_experts(self, position: int, experts: ExpertsAudit) -> list[Deviation]:
        layer, coverage, fit = experts.bench.layer, self._report.coverage, experts.bench.tolerance.fit
        self._fit = fit
        survey = survey_experts(experts.bench, experts.maker)
        failure = survey.failure or next((trial for trial in experts.real_trials() if trial.failed), None)
        if (
            not failure
            and (at_one_token := experts.one_token_trial(survey.first.case, not self._is_round_robin)).failed
        ):
            failure = at_one_token
        tests = cheap_tests(layer, experts.maker.stored, self._options) + self._costly_tests_for(position)
        if failure := failure or self._first_failure(experts, tests):
            return self._explain(experts, failure)
        self._passed[position] = tests
        coverage.smallest_gain = max(coverage.smallest_gain, survey.smallest_gain)
        coverage.experts -= len(survey.unreached)
        if survey.unreached:
            self._report.note(f"Layer {layer.spec.number}: experts {short_ranges(survey.unreached)} were not reached.")
        if fit.is_too_exact and layer.spec.activations:
            detail = f"the kernel declares {layer.spec.activations.name} activations, and shows no such rounding"
            return [Deviation(layer.spec.number, "kernel", Cause.ACTIVATIONS_UNQUANTIZED, detail)]
        return []

    def _costly_tests_for(self, position: int) -> list[Test]:
        if not self._is_round_robin:
            return self._costly
        return self._failed_tests + self._costly[position :: len(self._layers)]

    def _first_failure(self, experts: ExpertsAudit, tests: Sequence[Test]) -> Trial | None:
        for test in tests:
            if trial := experts.run(test, self._report):
                if self._is_round_robin and test in self._costly and test not in self._failed_tests:
                    self._failed_tests.append(test)
                return trial
        return None

    def _explain(self, experts: ExpertsAudit, failure: Trial | None) -> list[Deviation]:
        return self._diagnosis.explain(experts.bench, experts.maker, failure) if failure else []

    def _audit_block(self, position: int, experts: ExpertsAudit, has_failed: bool) -> list[Deviation]:
        layer, stored, parts = experts.bench.layer, experts.maker.stored, self._report.coverage.parts
        add_once(parts, "experts")
        if not layer.spec.has_block:
            self._report.note("Only the routed experts were loaded, so the router and the block are not checked.")
            return []
        if stored.router is None:
            self._report.note("The oracle does not know this router, so it borrows the model's: it is not checked.")
            return []
        router, deviations = self._audit_router(position, experts, stored.router)
        if stored.block is None:
            self._report.note("The oracle does not know what this block adds to its routed experts: not checked.")
        if stored.block is None or deviations or has_failed:
            return deviations
        in_block = audit_block(experts.bench, experts.maker, router, stored.block)
        if in_block is None:
            self._report.note(f"Layer {layer.spec.number}: no row is clearly routed, so the block is not checked.")
            return []
        add_once(parts, "router", "routed scale", *(["shared expert"] if stored.block.shared else []))
        return in_block

    def _audit_router(self, position: int, experts: ExpertsAudit, router: Router) -> tuple[Router, list[Deviation]]:
        """Also gives the router as the engine may rightly hold it."""
        layer = experts.bench.layer
        rows = experts.maker.router_rows(0 if self._is_round_robin else MORE_ROUTER_ROWS)
        counts = [count for count in self._counts if count <= MAX_ROUTER_COUNT]
        if self._is_round_robin:
            every_row = min(len(rows), self._options.max_tokens or len(rows))
            counts = sorted({1, 2, 3, 4, 64, every_row, *self._options.tokens, *counts[position :: len(self._layers)]})
        if layer.spec.shows_choice:
            counts = [count for count in counts if count in (*CHOICE_COUNTS, *self._options.tokens, counts[-1])]
        if (routed := route(layer, rows, counts)) is None:
            if layer.spec.shows_choice:
                self._report.note("The kernel did not write out its experts, so they are checked by its outputs alone.")
            return router, []
        add_once(self._report.coverage.parts, "router")
        if experts.maker.stored.is_cast:
            router = held_router(router, layer.spec.dtype, routed)
        return router, audit_router(layer, router, routed, counts)

    def _note_coverage(self, layer: EngineLayer, experts: ExpertsAudit) -> None:
        coverage, tolerance = self._report.coverage, experts.bench.tolerance
        coverage.layers += 1
        coverage.experts += layer.spec.expert_count
        coverage.limit = max(coverage.limit, tolerance.floors.row)
        coverage.row_limit = max(coverage.row_limit, tolerance.typical_limit(experts.maker.draw(ROWS_FOR_THE_LIMIT)))
        add_once(coverage.rounding, str(tolerance.fit))
        add_once(coverage.kernels, *layer.kernels())
