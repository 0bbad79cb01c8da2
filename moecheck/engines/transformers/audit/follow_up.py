"""Following a failed call up, to say where and when it fails, and to keep the smallest call that shows it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moecheck.engines.auditing import Deviation
from moecheck.engines.transformers.audit import reproduction
from moecheck.engines.transformers.audit.calls import TOKEN_COUNTS, Call, CallMaker
from moecheck.engines.transformers.audit.diagnosis import diagnose
from moecheck.engines.transformers.audit.noise import fewest_rows_for_a_factor
from moecheck.engines.transformers.audit.oracle import Oracle
from moecheck.engines.transformers.audit.trial import Bench, Trial

REPEATS = 8
MAX_FOLLOW_UPS = 4


@dataclass(frozen=True)
class Timing:
    """When a fault shows."""

    token_counts: list[int]  # empty: at all of them, or it cannot be said
    repeatable: bool


class FollowUp:
    def __init__(self, bench: Bench, maker: CallMaker, pool: Callable[[Oracle], Call], backend: str | None) -> None:
        """`backend` is what a script would call to repeat a failure. None: no script could."""
        self._bench, self._maker, self._pool, self._backend = bench, maker, pool, backend
        self._timings: dict[tuple, Timing] = {}
        self.reproduction: dict[str, bytes] = {}

    def explain(self, trial: Trial) -> list[Deviation]:
        trial = self._sharpened(trial)
        return [self._timed(deviation, trial) for deviation in diagnose(trial)]

    def _sharpened(self, trial: Trial) -> Trial:
        """Try each expert alone, at the size that failed: the fault may be of one expert at one size."""
        if trial.call.is_isolated or trial.call.occasion or trial.misconduct:
            return trial
        oracle, size = trial.oracle, len(trial.call)
        isolated = self._maker.isolated(oracle, self._pool(oracle))
        rows = torch.arange(-(-len(isolated) // size) * size, device=isolated.index.device) % len(isolated)
        parts = [self._bench.run(oracle, isolated[chunk]) for chunk in rows.split(size)]
        output, errors, bad = (
            torch.cat([getattr(part, name) for part in parts]) for name in ("output", "errors", "bad")
        )
        joined = replace(trial, call=isolated[rows], output=output, errors=errors, bad=bad, call_size=size)
        return joined if any(found.experts for found in (diagnose(joined) if bad.any() else [])) else trial

    def _timed(self, deviation: Deviation, trial: Trial) -> Deviation:
        """Layers that fail alike share one follow-up."""
        key = (deviation.cause, tuple(deviation.experts), trial.call.occasion)
        if key not in self._timings and len(self._timings) < MAX_FOLLOW_UPS:
            self._timings[key] = self._find_timing(deviation, trial)
        timing = self._timings.get(key, Timing([], repeatable=True))
        if not timing.repeatable and deviation.cause not in ("stale rows", "kernel raises", "inputs changed"):
            detail = "the same call gives different outputs"
            return replace(deviation, cause="not repeatable", detail=detail, factor=None, experts=[])
        return replace(deviation, token_counts=timing.token_counts, occasion=trial.call.occasion)

    def _find_timing(self, deviation: Deviation, trial: Trial) -> Timing:
        oracle, bench = trial.oracle, self._bench
        rows = trial.bad | (trial.misconduct is not None)
        if deviation.experts:
            rows &= torch.isin(trial.call.lead_experts, trial.call.index.new_tensor(deviation.experts))
        suspects = trial.call[rows]
        original = self._maker.draw(suspects, trial.call_size) if trial.call_size else trial.call
        repeats = []
        for _ in range(REPEATS):
            bench.run(oracle, self._maker.draw(self._pool(oracle), min(len(original), 16)))
            repeats.append(bench.run(oracle, original))
        if not all(repeat.failed and repeat.agrees_with(repeats[0]) for repeat in repeats):
            self._keep_reproduction(trial)
            return Timing([], repeatable=False)
        counts = sorted({*TOKEN_COUNTS, len(original)})
        failing = []
        for count in counts:
            if (attempt := bench.run(oracle, self._maker.draw(suspects, count))).failed:
                self._keep_reproduction(attempt)
                failing.append(count)
        self._keep_reproduction(repeats[-1])
        # Under quantized activations, a small factor cannot show in a call of a few rows.
        fewest = fewest_rows_for_a_factor(oracle) if oracle.activations else 1
        always = all(count in failing for count in counts if count >= fewest)
        return Timing([] if always and failing else failing or [len(original)], repeatable=True)

    def _keep_reproduction(self, trial: Trial) -> None:
        """The first one kept is the smallest, since counts are tried in rising order."""
        if self._backend and not self.reproduction:
            self.reproduction = reproduction.files(trial, self._backend)
