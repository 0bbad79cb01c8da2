"""How much each candidate loses against an original, from their snapshots. Nothing here is gated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from moecheck.checks.comparability import require_comparable
from moecheck.checks.judging import judge
from moecheck.checks.probes import TOP_K
from moecheck.checks.replay import layer_trace, probe_ids, shared_part
from moecheck.checks.tasks.comparison import score_column
from moecheck.checks.tasks.gated_metrics import gated_directions, short_name
from moecheck.compare.departure import relative_change
from moecheck.compare.divergence import from_arrays, is_finite, kl_by_token
from moecheck.compare.ranking import Measure, Samples, block_means, rank
from moecheck.compare.verdict import Finding
from moecheck.errors import UsageError
from moecheck.store.ran import Ran
from moecheck.store.snapshot import Measurement, Snapshot

KL, AGREEMENT, PERPLEXITY = f"top-{TOP_K} KL", "same top token", "perplexity ratio"
WORST_SHOWN, MIN_TOKENS_OF_AN_EXPERT = 3, 16


@dataclass(frozen=True)
class Place:
    layer: int
    expert: int | None
    error: float


@dataclass
class Side:
    name: str
    ran: Ran
    findings: list[Finding] = field(default_factory=list)  # of its own checks, with no baseline
    worst_by: str | None = None  # "weights", or the MoE blocks' "outputs"
    worst_layers: list[Place] = field(default_factory=list)
    worst_experts: list[Place] = field(default_factory=list)


@dataclass
class Losses:
    original: Side
    candidates: list[Side]
    measures: list[Measure]
    notes: list[str]

    @property
    def outcome(self) -> str:
        return "fail" if any(side.findings for side in (self.original, *self.candidates)) else "pass"


def losses(names: Sequence[str], snapshots: Sequence[Snapshot]) -> Losses:
    """The original comes first."""
    sides = [Side(name, each.manifest.ran, _own_findings(each)) for name, each in zip(names, snapshots, strict=True)]
    original, *candidates = snapshots
    shared, notes = _shared_checks(snapshots)
    for side, candidate in zip(sides[1:], candidates, strict=True):
        _require_comparable(side.name, original, candidate, shared)
        _note_worst(side, original, candidate, "replay" in shared)
    table: list[Samples] = []
    for name in shared:
        measured = [snapshot.measurements[name] for snapshot in snapshots]
        table += _of_replay(measured) if name == "replay" else _of_task(name, measured)
        notes.append(_size_of(name, measured))
    if not table and not any(side.findings for side in sides):
        raise UsageError("These have no finished replay or task in common. Give runs of one recipe.")
    notes += [f"{side.name}: {note}" for side in sides for note in side.ran.notes]
    return Losses(sides[0], sides[1:], rank(table), notes)


def _own_findings(snapshot: Snapshot) -> list[Finding]:
    return [finding for check in judge(None, snapshot).checks for finding in check.findings]


def _shared_checks(snapshots: Sequence[Snapshot]) -> tuple[list[str], list[str]]:
    """Those that give figures, and that every side has finished; and notes on the rest."""
    every = {name: each.header for side in snapshots for name, each in side.measurements.items()}
    names = [name for name, header in every.items() if header.kind in ("replay", "task") and not header.repeats]
    shared = [name for name in names if all(_is_usable(side.measurements.get(name)) for side in snapshots)]
    return shared, [f"Left out, since not every side has finished it: {name}." for name in names if name not in shared]


def _is_usable(measured: Measurement | None) -> bool:
    if measured is None or not measured.header.complete or measured.header.interruption:
        return False
    if measured.header.kind != "replay":
        return True
    return all(is_finite(from_arrays(id, measured.arrays)).all() for id in probe_ids(measured))


def _require_comparable(name: str, original: Snapshot, candidate: Snapshot, shared: Sequence[str]) -> None:
    # A quantized model has a hub id of its own.
    ran = candidate.manifest.ran.model_copy(update={"revision": None})
    try:
        require_comparable(original, ran, {check: candidate.measurements[check].header for check in shared})
    except UsageError as error:
        cause = str(error).partition(". ")[0].replace("baseline", "original")
        raise UsageError(f"{name}: {cause}. Give editions of one model, measured with one recipe.") from error


def _of_replay(measured: Sequence[Measurement]) -> Iterator[Samples]:
    ids = probe_ids(shared_part(measured[1], *measured))
    original, *candidates = ([from_arrays(id, side.arrays) for id in ids] for side in measured)
    by_token = {
        KL: kl_by_token,
        AGREEMENT: lambda first, second: first.top_ids[:, 0] == second.top_ids[:, 0],
        PERPLEXITY: lambda first, second: np.maximum(first.chosen, -80) - np.maximum(second.chosen, -80),
    }
    for name, function in by_token.items():
        blocks = [block_means(list(map(function, original, side))) for side in candidates]
        means = [mean for mean, _ in blocks]
        yield Samples(name, name == AGREEMENT, means, weights=blocks[0][1], is_logarithm=name == PERPLEXITY)


def _of_task(name: str, measured: Sequence[Measurement]) -> Iterator[Samples]:
    ids, directions = _common_items(measured), gated_directions(measured[0])
    by_id = [{record["id"]: record for record in side.records} for side in measured]
    for key, higher_is_better in directions.items():
        scores = np.array([score_column((side[id] for id in ids), key) for side in by_id]).reshape(len(by_id), -1)
        original, *candidates = scores[:, np.isfinite(scores).all(axis=0)]
        if len(original) and higher_is_better is not None:
            yield Samples(f"{name} {short_name(key, directions)}", higher_is_better, candidates, original)


def _common_items(measured: Sequence[Measurement]) -> list[str]:
    common = set.intersection(*({record["id"] for record in side.records} for side in measured))
    return [record["id"] for record in measured[0].records if record["id"] in common]


def _size_of(name: str, measured: Sequence[Measurement]) -> str:
    if name != "replay":
        return f"{name}: {len(_common_items(measured))} items."
    probes = shared_part(measured[1], *measured).records
    return f"replay: {sum(len(record['likeliest']) for record in probes):,} tokens."


def _note_worst(side: Side, original: Snapshot, candidate: Snapshot, has_replay: bool) -> None:
    """The weights tell what a layer itself loses. Its output holds what earlier layers lost too."""
    scanned = candidate.measurements.get("scan")
    figures = scanned.header.about.get("figures", {}) if scanned else {}
    if figures.get("worst_experts"):
        side.worst_by = "weights"
        side.worst_layers = [Place(expert=None, **each) for each in figures["worst_layers"][:WORST_SHOWN]]
        side.worst_experts = [Place(**each) for each in figures["worst_experts"][:WORST_SHOWN]]
    elif has_replay:
        _note_worst_outputs(side, original.measurements["replay"], candidate.measurements["replay"])


def _note_worst_outputs(side: Side, original: Measurement, candidate: Measurement) -> None:
    before, after = (layer_trace(each, probe_ids(candidate)) for each in (original, candidate))
    if before is None or after is None:
        return
    change, layers, experts = relative_change(before.sketch, after.sketch), [], []
    for position, layer in enumerate(candidate.header.about["layers"]):
        layers.append(Place(layer, None, float(change[:, position].mean())))
        routing = before.routing[:, position].astype(int)
        counts = np.bincount(routing.ravel())
        totals = np.bincount(routing.ravel(), change[:, position].repeat(routing.shape[1]))
        often = np.flatnonzero(counts >= MIN_TOKENS_OF_AN_EXPERT).tolist()
        experts += [Place(layer, expert, float(totals[expert] / counts[expert])) for expert in often]
    side.worst_by = "outputs"
    side.worst_layers, side.worst_experts = (
        sorted(places, key=lambda place: -place.error)[:WORST_SHOWN] for places in (layers, experts)
    )
