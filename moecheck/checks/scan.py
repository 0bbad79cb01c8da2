"""scan: are a checkpoint's stored weights and scales usable, and as near to the original as their format allows?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

from moecheck.auditor.report import NO_LAYER
from moecheck.causes import Cause
from moecheck.checks.deviations import DeviationRecord, findings_of
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.verdict import CheckResult, Finding, Table
from moecheck.config.recipe import Recipe
from moecheck.engines.model_files import ModelFiles, local_folder
from moecheck.engines.protocol import Engine, Served
from moecheck.errors import Unsupported
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, Measurement
from moecheck.store.validation import Stored

if TYPE_CHECKING:
    from moecheck.auditor.scan.inventory import Inventory
    from moecheck.auditor.scan.scan import ScanReport

WORST_KEPT, WORST_SHOWN = 20, 5


class ExpertError(Stored):
    layer: int
    expert: int
    error: float


class ScanFigures(Stored):
    layers: int
    experts: int
    other_matrices: int
    warnings: list[str]
    other_tensors: int = 0
    uncompared: int = 0
    norms_only: bool = False
    original: str | None = None
    smallest_gain: float | None = None
    worst_experts: list[ExpertError] = []


class ScanAbout(Stored):
    figures: ScanFigures
    notes: list[str]


class ScanPlan:
    def __init__(self, files: ModelFiles, original: str | None, layers: Sequence[int] | None = None) -> None:
        from moecheck.auditor.scan.scan import Scanner  # it imports torch, which judging does not need

        model = _inventory(files)
        self._layers = [layer for layer in model.layers if not layers or layer.number in layers]
        self._is_whole = not layers
        self._original = ModelFiles(original, None, files.architecture) if original else None
        self._scanner = Scanner(model, _inventory(self._original) if self._original else None)
        self.header = CheckHeader(kind="scan")

    def measure(self, into: Measurement) -> Iterator[None]:
        steps = sum(layer.count for layer in self._layers) * (2 if self._original else 1)
        with progress("scan", steps) as advance:
            report = self._scanner.scan(self._layers, self._is_whole, advance)
        into.records = [asdict(deviation) for deviation in report.deviations]
        figures = _figures(report) | {"original": self._original.portable_name if self._original else None}
        into.header.about, into.header.complete = {"figures": figures, "notes": report.notes}, True
        yield

    def measure_noise(self, measured: Measurement) -> None:
        """The scan needs no baseline."""


def _inventory(files: ModelFiles) -> "Inventory":
    from moecheck.auditor.scan.inventory import Inventory
    from moecheck.engines.transformers.config_defaults import with_defaults

    return Inventory(*files.checkpoint(), with_defaults, files.known_spec)


def plan(name: str, recipe: Recipe, engine: Engine, layers: Sequence[int] | None = None) -> ScanPlan:
    target = recipe.target
    folder = local_folder(target.model, target.revision)
    if isinstance(engine, Served) and not (folder and any(folder.glob("*.safetensors"))):
        raise Unsupported("the checkpoint's safetensors files are not on this machine")
    return ScanPlan(ModelFiles(target.model, target.revision, target.architecture), recipe.scan.original, layers)


def is_due(recipe: Recipe, engine: Engine) -> bool:
    """Whether a run includes the scan unasked: for a quantized checkpoint, or if there is an original."""
    is_quantized = engine.ran().quant != "none"  # this starts a server, which fetches its model
    folder = local_folder(recipe.target.model, recipe.target.revision) if is_quantized else None
    return bool(recipe.scan.original or (folder and ModelFiles(str(folder), None).stored.quant != "none"))


def validate(measurement: Measurement) -> None:
    ScanAbout.model_validate(measurement.header.about)
    for record in measurement.records:
        DeviationRecord.model_validate(record)


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    figures, findings = measured.header.about["figures"], _findings(measured.records)
    scope = f"{figures['experts']} experts in {figures['layers']} {'layer' if figures['layers'] == 1 else 'layers'}"
    stored = ScanFigures.model_validate(figures)
    if stored.other_tensors:
        scope += f", and {stored.other_tensors} other tensors"
    notes = [*(f"Warning: {warning}" for warning in figures["warnings"]), *measured.header.about["notes"]]
    if findings:
        wrong = {(record["layer"], expert) for record in measured.records for expert in record["experts"]}
        summary = f"{len(wrong)} wrong of {scope}" if wrong else f"a fault outside the experts; scanned {scope}"
    elif stored.original:
        summary = f"{scope}, {_claim(stored)}"
        notes.append(f"A scale that is off by {stored.smallest_gain or 0:.1%} in one expert would have shown.")
    else:
        summary = f"{scope}, with plausible weights and scales; no original was compared"
        notes.append("A scale that is wrong by a small factor shows only in `moecheck scan --original MODEL`.")
    result = CheckResult(name, summary, dict(figures), findings, notes)
    if worst := figures["worst_experts"][:WORST_SHOWN]:
        rows = [[str(each["layer"]), str(each["expert"]), f"{each['error']:.2%}"] for each in worst]
        title = f"Worst experts (mean {figures['mean_error']:.2%})"
        result.tables.append(Table(title, ["layer", "expert", "error of its weights"], rows))
    return result


def _findings(records: Sequence[dict[str, Any]]) -> list[Finding]:
    """A finding names its first layer's tensors, so it joins only the layers in which the same ones are wrong."""
    names = defaultdict(set)
    for record in records:
        names[record["layer"], record["cause"]].add(record.get("detail", "").partition(":")[0])
    groups: dict[Any, list[dict[str, Any]]] = defaultdict(list)
    for record in records:
        if record.get("experts"):
            groups["experts"].append(record)
        elif record["layer"] == NO_LAYER and record["cause"] == Cause.CONFIG_DIFFERS:
            groups[record.get("detail")].append(record)
        else:
            groups[frozenset(names[record["layer"], record["cause"]])].append(record)
    return [finding for group in groups.values() for finding in findings_of(group)]


def _claim(figures: ScanFigures) -> str:
    if figures.norms_only:
        claim = f"with the norms that they have in {figures.original}; their rotated values were not compared"
    else:
        claim = f"as near to {figures.original} as the format allows"
    if figures.uncompared:
        claim += f"; {figures.uncompared} more not compared"
    return claim


def _figures(report: "ScanReport") -> dict[str, Any]:
    counts = ("layers", "experts", "other_matrices", "other_tensors", "uncompared")
    figures = {name: getattr(report, name) for name in (*counts, "norms_only", "warnings")}
    errors, by_layer = report.expert_errors, defaultdict(list)
    for (layer, _), error in errors.items():
        by_layer[layer].append(error)
    layers = [{"layer": layer, "error": fmean(of_layer)} for layer, of_layer in by_layer.items()]
    experts = [{"layer": layer, "expert": expert, "error": error} for (layer, expert), error in errors.items()]
    return figures | {
        "smallest_gain": report.smallest_gain,
        "mean_error": fmean(errors.values()) if errors else None,
        "worst_layers": sorted(layers, key=lambda each: -each["error"])[:WORST_KEPT],
        "worst_experts": sorted(experts, key=lambda each: -each["error"])[:WORST_KEPT],
    }
