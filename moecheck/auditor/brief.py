"""A few cheap calls in each layer, for a model that has passed the audit and has since served traffic."""

from collections.abc import Sequence
from dataclasses import replace

from moecheck.auditor.audit import Auditor, read_once
from moecheck.auditor.calls import CallMaker
from moecheck.auditor.coverage import Claim
from moecheck.auditor.experts import ExpertsAudit, Test, of_size
from moecheck.auditor.model import StoredLayer
from moecheck.auditor.report import Deviation, add_once
from moecheck.auditor.trial import Bench

DECODE_SIZE, PREFILL_SIZE = 1, 32
SEEDED_ROWS = 64
ENOUGH_GAIN = 0.1  # an expert that is surely within this gets no more rows


class BriefAuditor(Auditor):
    """The same oracle and judge, without the weights, the sweep of sizes and the unusual calls."""

    _enough_gain = ENOUGH_GAIN

    def audit_layer(self, position: int, stored: StoredLayer) -> list[Deviation]:
        layer, coverage = self._layers[position], self.report.coverage
        spec = layer.spec
        # The first audit has told of the parts that it sees only partly.
        gaps = [gap for gap in stored.gaps if gap.is_whole or not gap.is_known]
        self.report.gaps += [replace(gap, layers=[spec.number]) for gap in gaps]
        coverage.layers += 1
        coverage.experts += spec.expert_count
        experts = ExpertsAudit(layer, read_once(stored, spec), self._caller, self._options, self._fit, SEEDED_ROWS)
        tests = [of_size(size) for size in self._sizes()]
        if deviations := self._audit_experts(experts, tests):
            return deviations
        router, deviations = self._audit_router(position, experts)
        if deviations or (block := self._open_block(experts, router)) is None:
            return deviations
        add_once(coverage.parts, "block")
        return self._run_on_block(block, tests)

    def _audit_experts(self, experts: ExpertsAudit, tests: Sequence[Test]) -> list[Deviation]:
        self._note_fit(experts.bench)
        survey, deviations = self._survey_replicas(experts, self._enough_gain)
        if deviations := deviations or self._run_on_experts(experts, tests):
            return deviations
        self._claim_experts(experts, survey)
        return []

    def _claim(self, bench: Bench, maker: CallMaker, smallest_gain: float) -> Claim:
        """Nothing is claimed of a single row: to find its limit would take a quarter of the time."""
        sizes = sorted(bench.judged_sizes)
        self.report.coverage.claim(bench.part, Claim(sizes, max(sizes, default=0), smallest_gain=smallest_gain))
        return self.report.coverage.claims[bench.part]

    def _router_counts(self, position: int, row_count: int) -> list[int]:
        return self._sizes()

    def _sizes(self) -> list[int]:
        return [DECODE_SIZE, min(PREFILL_SIZE, self._options.max_tokens or PREFILL_SIZE)]


class RebalancedAuditor(BriefAuditor):
    """A rebalancing copies experts from rank to rank, so each replica is surveyed as finely as before."""

    _enough_gain = 0.0
