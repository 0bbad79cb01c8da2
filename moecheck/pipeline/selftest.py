"""Measuring the gate itself: which check sees which fault, and does any cry wolf?"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from moecheck.checks.judging import judge
from moecheck.checks.protocol import Plan
from moecheck.compare.selftest import Outcome
from moecheck.config.recipe import Recipe
from moecheck.engines.auditing import Change, Injectable
from moecheck.engines.protocol import Engine
from moecheck.errors import UsageError, unknown_name
from moecheck.pipeline import runner
from moecheck.progress import track
from moecheck.store.snapshot import Snapshot


def choose_changes(engine: Engine, baseline: Snapshot | None, names: Sequence[str]) -> list[Change]:
    """`names` are of faults, or 'harmless'. None means all."""
    if not isinstance(engine, Injectable):
        raise UsageError("This engine cannot inject faults. Run selftest on the transformers engine.")
    changes = engine.changes(*_rare_pair(engine, baseline))
    known = [change.kind if change.harmless else change.name.partition(":")[0] for change in changes]
    for name in set(names) - set(known):
        raise unknown_name("fault", name, set(known))
    return [change for change, name in zip(changes, known, strict=True) if name in names or not names]


def try_changes(
    recipe: Recipe, engine: Engine, plans: Mapping[str, Plan], baseline: Snapshot, changes: Sequence[Change]
) -> Iterator[Outcome]:
    assert isinstance(engine, Injectable)
    for change in track("selftest", changes):
        if change.obstacle:
            yield Outcome(change, None)
            continue
        with engine.changed(change):
            run = runner.measure(recipe, engine, plans, baseline)
        yield Outcome(change, judge(baseline, run))


def _rare_pair(engine: Engine, baseline: Snapshot | None) -> tuple[int, int]:
    """The middle MoE layer, and the expert there that the probes used least."""
    ran = engine.ran()
    middle = len(ran["moe_layers"]) // 2
    replay = baseline.measurements.get("replay") if baseline else None
    routings = (
        [array[:, middle].ravel() for key, array in replay.arrays.items() if key.endswith("/routing")] if replay else []
    )
    uses = np.bincount(np.concatenate([np.zeros(0, int), *routings]), minlength=ran["experts"])
    return ran["moe_layers"][middle], int(uses.argmin())
