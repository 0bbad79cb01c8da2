"""The audit's plan: which calls go to which layer."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moecheck.config.recipe import AuditSettings
from moecheck.engines.auditing import AuditReport, Deviation
from moecheck.engines.transformers.audit.calls import PAST_CLAMP, PAST_FLOAT16, TOKEN_COUNTS, Call, CallMaker
from moecheck.engines.transformers.audit.diagnosis import unquantized_activations
from moecheck.engines.transformers.audit.follow_up import FollowUp
from moecheck.engines.transformers.audit.oracle import Oracle
from moecheck.engines.transformers.audit.trial import Bench, Trial
from moecheck.engines.transformers.backends import Backend
from moecheck.engines.transformers.dispatch import LayerCall
from moecheck.engines.transformers.layers import MoeLayer

POOL_ROWS = 128
# Decode's sizes go to every layer, even when the other sizes are dealt out among them.
COUNTS_IN_EVERY_LAYER = 4

Case = Callable[[Oracle, Call], Call]


class Auditor:
    def __init__(self, backend: Backend, call: LayerCall, settings: AuditSettings, reproducible: bool) -> None:
        self._backend = backend
        self._bench = Bench(call, settings.tolerance, backend.activations is not None)
        self._maker = CallMaker(settings.seed)
        self._oracles: dict[int, Oracle] = {}
        self._pools: dict[int, Call] = {}
        self._failures: dict[int, Trial] = {}  # the first of each layer, until it is explained
        self._follow_up = FollowUp(self._bench, self._maker, self._pool, backend.name if reproducible else None)
        self._coverage: dict[str, int] = defaultdict(int)
        self.notes: set[str] = set()
        self.deviations: list[Deviation] = []
        self.intervened = False
        self._poisoned: list[Deviation] = []  # reported only if no layer's own fault explains it

    def observe(self, layer: MoeLayer, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Stands in for the layer during a forward pass."""
        oracle = self._oracle(layer)
        trial = self._try(oracle, Call.of(oracle, hidden, index, weights))
        self._coverage["real_rows"] += len(hidden)
        if not self._poisoned and not hidden.isfinite().all():
            detail = "its inputs hold NaN or infinity already, so the fault lies before the experts"
            self._poisoned = [Deviation(layer.number, "inputs", "non-finite", detail)]
        usable = trial.call.size.isfinite() & (trial.call.size > 0)
        if layer.number not in self._pools and usable.any():
            self._pools[layer.number] = self._maker.draw(trial.call[usable], POOL_ROWS)
        self.intervened |= trial.misconduct is not None
        return trial.output.to(hidden.dtype)

    def exercise(self, layers: Sequence[MoeLayer], spread: bool) -> None:
        """Make the forced calls. With `spread`, each costly one goes to one layer."""
        common, costly = self._cases()
        for layer in layers:
            oracle = self._oracle(layer)
            self._coverage["layers"] += 1
            self._coverage["experts"] += layer.expert_count
            isolated = self._bench.run(oracle, self._maker.isolated(oracle, self._pool(oracle)))
            if isolated.failed:
                self._failures[layer.number] = isolated  # the clearest evidence there is
            else:
                self.deviations += unquantized_activations(isolated)
                self._try_cases(oracle, common if spread else common + costly)
                self._repeat_after_another(oracle)
        for position, case in enumerate(costly if spread and layers else []):
            sound = [self._oracle(layer) for layer in layers if layer.number not in self._failures]
            if sound and self._try_cases(sound[position % len(sound)], [case]):
                for oracle in sound:
                    self._try_cases(oracle, [case])

    def explain_failures(self) -> None:
        for number, trial in sorted(self._failures.items()):
            if not any(known.layer == number and known.source == "kernel" for known in self.deviations):
                self.deviations += self._follow_up.explain(trial)
        self._failures.clear()

    def forget(self, layer: MoeLayer) -> None:
        del self._oracles[layer.number], self._pools[layer.number]

    def report(self, dtype: torch.dtype) -> AuditReport:
        bench = self._bench
        figures = {
            "calls": bench.calls,
            "rows": bench.rows,
            "worst_error": bench.worst_error,
            "limit": bench.limit(dtype),
        }
        return AuditReport(
            {**self._coverage, **figures},
            list(self.deviations or self._poisoned),
            sorted(self.notes),
            self._follow_up.reproduction,
        )

    def _cases(self) -> tuple[list[Case], list[Case]]:
        maker = self._maker

        def of_size(count: int) -> Case:
            return lambda _, pool: maker.draw(pool, count)

        def of_peak(peak: float) -> Case:
            return lambda oracle, pool: maker.large(oracle, pool, peak)

        sizes = [of_size(count) for count in TOKEN_COUNTS]
        common = [*sizes[:COUNTS_IN_EVERY_LAYER], of_peak(PAST_CLAMP), of_peak(PAST_FLOAT16)]
        return common, [*sizes[COUNTS_IN_EVERY_LAYER:], maker.crowded]

    def _oracle(self, layer: MoeLayer) -> Oracle:
        if layer.number not in self._oracles:
            declared = {"packed": bool(self._backend.quant), "activations": self._backend.activations}
            self._oracles[layer.number] = Oracle.of(layer).but(**declared)
            if self._oracles[layer.number].borrows_code:
                self.notes.add("The oracle borrows this architecture's own gate or norm, so a bug in those is unseen.")
        return self._oracles[layer.number]

    def _pool(self, oracle: Oracle) -> Call:
        if oracle.layer.number not in self._pools:
            self._pools[oracle.layer.number] = self._maker.seeded(oracle, POOL_ROWS)
        return self._pools[oracle.layer.number]

    def _try(self, oracle: Oracle, call: Call) -> Trial:
        trial = self._bench.run(oracle, call)
        if trial.failed:
            self._failures.setdefault(oracle.layer.number, trial)
        return trial

    def _try_cases(self, oracle: Oracle, cases: Sequence[Case]) -> bool:
        return any(self._try(oracle, case(oracle, self._pool(oracle))).failed for case in cases)

    def _repeat_after_another(self, oracle: Oracle) -> None:
        first, other = (self._maker.draw(self._pool(oracle), 1) for _ in range(2))
        for call in (first, other, first):
            self._try(oracle, call)
