"""The scan's plan: each layer's experts, and then the other tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from moecheck.auditor.report import Deviation, short_ranges
from moecheck.auditor.scan import alone
from moecheck.auditor.scan.activations import NormOutput, StaticScales, kv_scales, wrong_kv_scales
from moecheck.auditor.scan.alone import Problem, Summary
from moecheck.auditor.scan.configs import ConfigComparison
from moecheck.auditor.scan.distance import TUNED
from moecheck.auditor.scan.inventory import KV_SCALE, NOT_A_WEIGHT, OF_AN_EXPERT, Inventory, place
from moecheck.auditor.scan.missing import left_unquantized, missing_tensors
from moecheck.auditor.scan.original import Comparison
from moecheck.auditor.scan.shapes import Shape, misshapen_experts, misshapen_tensors, wrong_bias
from moecheck.causes import Cause
from moecheck.formats.checkpoint import DamagedMatrix
from moecheck.formats.experts import StoredExperts
from moecheck.formats.matrix import StoredMatrix

MAY_BE_TRAINED_SO = (Cause.EXPERT_DEAD, Cause.EXPERTS_DUPLICATED, Cause.BAD_WEIGHT_SCALE, Cause.TENSOR_ZERO)
NAMES_SHOWN = 5


@dataclass
class ScanReport:
    layers: int = 0
    experts: int = 0
    other_matrices: int = 0  # the quantized ones
    other_tensors: int = 0  # all that were read outside the experts, those matrices among them
    uncompared: int = 0  # experts and other tensors that have nothing in the original to be compared with
    norms_only: bool = False
    deviations: list[Deviation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    expert_errors: dict[tuple[int, int], float] = field(default_factory=dict)  # against the original
    smallest_gain: float | None = None


class Scanner:
    def __init__(self, model: Inventory, original: Inventory | None) -> None:
        self._model, self._original, self._checkpoint, self._report = model, original, model.checkpoint, ScanReport()
        self._comparison = comparison = Comparison(model, original) if original else None
        # Where the original can tell, it is not guessed what a trained model looks like.
        self._guesses = comparison is None or comparison.is_rotated
        self._scales = StaticScales(model)
        self._unfusable: dict[int, int] = {}  # by layer, the number of experts
        self._mixed: list[int] = []
        self._ignored: list[int] = []
        # Of the usable tensors outside the experts, by key.
        self._shapes: dict[str, Shape] = {}
        self._summaries: dict[str, Summary] = {}

    def scan(self, layers: Sequence[StoredExperts], is_whole: bool, advance: Callable[[int], None]) -> ScanReport:
        """`is_whole`: these are all the layers, and the tensors outside their experts are scanned too."""
        report = self._report
        if self._original:
            self._compare_configs(self._original)
        for layer in layers:
            self._scan_layer(layer, advance)
        if is_whole:
            self._scan_others(advance)
        if count := self._scales.unjudged:
            report.notes.append(f"The inputs of {count} matrices cannot be estimated, so their scales may be far off.")
        if self._guesses and any(found.cause in MAY_BE_TRAINED_SO for found in report.deviations):
            report.notes.append("If the model was trained so, `moecheck scan --original MODEL` can tell.")
        if self._comparison:
            self._conclude(self._comparison)
        # Wrong weights make their inputs' scales look wrong too.
        wrong = {(found.layer, expert) for found in report.deviations for expert in found.experts}
        for found in self._scales.deviations:
            if not any((found.layer, expert) in wrong for expert in found.experts):
                report.deviations.append(found)
        self._warn()
        report.deviations.sort(key=lambda found: (found.cause != Cause.CONFIG_DIFFERS, found.layer))
        return report

    def _compare_configs(self, original: Inventory) -> None:
        configs = ConfigComparison(self._model, original)
        self._report.deviations += configs.deviations
        if configs.unjudged:
            self._report.warnings.append(f"The configs also differ in {_some(configs.unjudged)}, which is not judged.")

    def _scan_layer(self, layer: StoredExperts, advance: Callable[[int], None]) -> None:
        if layer.stated_count is not None and layer.stored_count > layer.stated_count:
            detail = f"it states {layer.stated_count} experts, and {layer.stored_count} are stored"
            self._report.deviations.append(Deviation(layer.number, "checkpoint", Cause.CONFIG_DIFFERS, detail))
        norm = self._scales.norm_output(layer.number, self._model.expert_norm(layer.number))
        summaries: dict[str, dict[int, Summary]] = defaultdict(dict)
        for expert in range(layer.count):
            for name in layer.projections:
                if summary := self._scan_expert_matrix(layer, expert, name, norm):
                    summaries[name][expert] = summary
            advance(1)
        for expert, name, problem in list(misshapen_experts(self._model, layer, summaries)):
            self._add(layer.number, expert, name, [problem])
            del summaries[name][expert]
        for name, of_projection in summaries.items():
            odd = [*alone.odd_input_scales(of_projection, name)]
            odd += alone.odd_weights(of_projection) if self._guesses else ()
            for expert, problem in odd:
                self._add(layer.number, expert, name, [problem])
        readable = [expert for expert in range(layer.count) if all(expert in summaries[n] for n in layer.projections)]
        for expert in readable:
            matrices = {name: summaries[name][expert] for name in layer.projections}
            self._scales.add_expert(layer.number, expert, norm, matrices)
        if self._comparison:
            self._compare_layer(self._comparison, layer, readable, advance)
        self._note_layer(layer, summaries, readable)

    def _compare_layer(
        self, comparison: Comparison, layer: StoredExperts, readable: list[int], advance: Callable[[int], None]
    ) -> None:
        experts = [expert for expert in readable if comparison.has_expert(layer, expert)]
        self._report.uncompared += len(readable) - len(experts)
        if experts:
            comparison.start_layer(layer, experts)
        for expert in experts:
            comparison.add_expert(layer, expert)
            advance(1)

    def _scan_expert_matrix(
        self, layer: StoredExperts, expert: int, name: str, norm: NormOutput | None
    ) -> Summary | None:
        """None: nothing more can be learnt of it."""
        try:
            key = layer.key(expert, name)
        except DamagedMatrix as damage:
            self._add(layer.number, expert, name, [(Cause.EXPERT_MISSING, damage.problem)])
            return None
        matrix = self._usable(layer.number, expert, name, lambda: layer.read(expert, name))
        if matrix is None:
            return None
        if matrix.scheme is None and (scheme := self._checkpoint.scheme(key)):
            self._add(layer.number, expert, name, [(Cause.LEFT_UNQUANTIZED, f"its configuration says {scheme.name}")])
        needs_bias = self._original is None and self._model.spec.has_expert_bias
        if problem := wrong_bias(layer, expert, name, matrix.shape[0], needs_bias):
            self._add(layer.number, expert, name, [problem])
            return None
        return alone.summarize(matrix, norm.weight if norm else None)

    def _scan_others(self, advance: Callable[[int], None]) -> None:
        model, report = self._model, self._report
        for key in self._checkpoint.keys:
            if key in model.expert_keys or (KV_SCALE.search(key) and model.locate(key)):
                continue
            if self._checkpoint.is_quantized(key):
                self._scan_quantized(key)
            else:
                self._scan_unquantized(key)
            advance(0)
        report.other_tensors = len(self._shapes)
        self._scales.add_others(self._summaries)
        self._scales.judge_medians()
        report.deviations += wrong_kv_scales(model, self._summaries)
        if self._checkpoint.family and self._checkpoint.family.has_kv_scales and not kv_scales(model):
            report.warnings.append("The config states static KV scales, and none is stored. Engines then use 1.")

        if model.depth:
            report.deviations += missing_tensors(model, self._original)
            report.deviations += left_unquantized(model)
        else:
            report.warnings.append("The config states no number of layers, so missing tensors were not looked for.")
        if self._comparison:
            self._compare_others(self._comparison, list(self._shapes))
        else:
            report.deviations += misshapen_tensors(model, self._shapes).values()

    def _scan_quantized(self, key: str) -> None:
        number, name = place(key)
        is_a_matrix = self._model.locate(key) and key.endswith(".weight") and "conv" not in key
        if len(self._checkpoint.stored_shape(key)) > 2 and not is_a_matrix:  # such as a drafter's stack of experts
            self._report.uncompared += bool(self._comparison)
            return
        self._report.other_matrices += 1
        if (matrix := self._usable(number, None, name, partial(self._checkpoint.matrix, key))) is None:
            return
        summary = alone.summarize(matrix, self._norm_weight(key))
        problem = alone.implausible_size(summary.size) if summary.size else (Cause.TENSOR_ZERO, "it is all zero")
        if problem and self._guesses:
            self._add(number, None, name, [problem])
            return
        self._shapes[key], self._summaries[key] = matrix.shape, summary

    def _scan_unquantized(self, key: str) -> None:
        checkpoint, (number, name) = self._checkpoint, place(key)
        shape = tuple(checkpoint.stored_shape(key))
        problem = alone.non_finite(checkpoint.pieces(key), key.endswith("weight"))
        if (
            not problem
            and self._guesses
            and self._must_not_be_zero(key, shape)
            and alone.is_zero(checkpoint.pieces(key))
        ):
            problem = Cause.TENSOR_ZERO, "it is all zero"
        if problem:
            self._add(number, None, name, [problem])
            return
        self._shapes[key] = shape
        # What these give out sets the size of what a static scale holds.
        is_a_source = key.endswith(("k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight"))
        if is_a_source and checkpoint.family and len(shape) == 2 and 0 not in shape:
            self._summaries[key] = alone.summarize(checkpoint.matrix(key), self._norm_weight(key))

    def _must_not_be_zero(self, key: str, shape: Shape) -> bool:
        if not key.endswith(".weight") or self._model.locate(key) is None:
            return False
        return len(shape) == 2 or (key.endswith("norm.weight") and self._model.has_plain_norms)

    def _norm_weight(self, key: str) -> Tensor | None:
        if (found := self._model.locate(key)) is None:
            return None
        norm = self._scales.norm_output(found[0], self._model.input_norm(*found))
        return norm.weight if norm else None

    def _compare_others(self, comparison: Comparison, keys: list[str]) -> None:
        comparison.add_others(keys)
        left = [key for key in keys if key not in comparison.other_keys]
        left = [key for key in left if not (NOT_A_WEIGHT.search(key) or OF_AN_EXPERT.search(key))]
        self._report.other_tensors = len(comparison.other_keys)
        self._report.uncompared += len(left)
        if left:
            self._report.notes.append(f"Not compared, as new or outside the text model: {_some(left)}.")

    def _usable(
        self, layer: int, expert: int | None, name: str, read: Callable[[], StoredMatrix]
    ) -> StoredMatrix | None:
        try:
            matrix = read()
        except DamagedMatrix as damage:
            self._add(layer, expert, name, [(Cause.BAD_WEIGHT_SCALE, damage.problem)])
            return None
        problem = alone.unusable(matrix) or (alone.zeroed_scale(matrix) if self._guesses else None)
        self._add(layer, expert, name, [problem, alone.unusable_input_scale(matrix)])
        return None if problem else matrix

    def _add(self, layer: int, expert: int | None, name: str, problems: Iterable[Problem | None]) -> None:
        for cause, detail in filter(None, problems):
            experts = [] if expert is None else [expert]
            self._report.deviations.append(Deviation(layer, "checkpoint", cause, f"{name}: {detail}", experts=experts))

    def _note_layer(self, layer: StoredExperts, summaries: dict[str, dict[int, Summary]], readable: list[int]) -> None:
        self._report.layers += 1
        self._report.experts += layer.count
        formats = {summary.format_name for by_expert in summaries.values() for summary in by_expert.values()}
        if len(formats) > 1:
            self._mixed.append(layer.number)
        elif formats == {"none"} and self._checkpoint.family:
            self._ignored.append(layer.number)
        gated = readable if "gate" in layer.projections else []
        if count := sum(alone.cannot_fuse(summaries["gate"][expert], summaries["up"][expert]) for expert in gated):
            self._unfusable[layer.number] = count

    def _conclude(self, comparison: Comparison) -> None:
        report = self._report
        report.deviations += comparison.deviations()
        report.expert_errors, report.smallest_gain = comparison.expert_errors(), comparison.smallest_gain
        report.norms_only = comparison.is_rotated
        if comparison.is_rotated:
            report.notes.append(
                "The weights are rotated, so only each matrix's norm is compared. There is no fair test of its "
                "values here: `moecheck compare` has one."
            )
            return
        if comparison.is_smoothed:
            report.notes.append("The weights are smoothed, so they are compared with those factors taken into account.")
        if comparison.typical_multiple > TUNED.matrix:
            report.notes.append("Many experts are far from the original: it may be another model, or a rotated one.")
        elif comparison.allowance == TUNED and not comparison.is_known_to_be_tuned:
            report.warnings.append(
                f"The experts lose {comparison.typical_multiple:.2g} times what rounding to the nearest value would, "
                "and the configuration does not say why. GPTQ does that on purpose; without it, this is a fault."
            )
        elif comparison.allowance == TUNED or comparison.is_smoothed:
            report.notes.append(
                f"GPTQ and AWQ move weights on purpose, so a matrix that they touched may lose {TUNED.matrix:g} "
                "times what rounding would. Whether that helped has no fair test here: `moecheck compare` has one."
            )

    def _warn(self) -> None:
        warnings = self._report.warnings
        if self._unfusable:
            warnings.append(
                f"In {sum(self._unfusable.values())} experts (layers: {short_ranges(self._unfusable)}), gate and up "
                "have different global or input scales. Most engines fuse the two, and use one scale for both."
            )
        if self._mixed:
            warnings.append(f"Engines take one format a layer, and these mix several: {short_ranges(self._mixed)}.")
        if self._ignored:
            warnings.append(f"The experts of these layers are not quantized: {short_ranges(self._ignored)}.")


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:NAMES_SHOWN])
    return shown if len(names) <= NAMES_SHOWN else f"{shown} and {len(names) - NAMES_SHOWN} more"
