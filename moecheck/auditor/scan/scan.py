"""The scan's plan: each layer's experts, and then the other tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from moecheck.auditor.report import Deviation, short_ranges
from moecheck.auditor.scan import alone
from moecheck.auditor.scan.alone import Problem, Summary
from moecheck.auditor.scan.distance import TUNED
from moecheck.auditor.scan.inventory import Inventory, place
from moecheck.auditor.scan.original import Comparison
from moecheck.causes import Cause
from moecheck.formats.checkpoint import DamagedMatrix
from moecheck.formats.experts import StoredExperts
from moecheck.formats.matrix import StoredMatrix

MAY_BE_TRAINED_SO = (Cause.EXPERT_DEAD, Cause.EXPERTS_DUPLICATED, Cause.BAD_WEIGHT_SCALE)


@dataclass
class ScanReport:
    layers: int = 0
    experts: int = 0
    other_matrices: int = 0
    deviations: list[Deviation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    expert_errors: dict[tuple[int, int], float] = field(default_factory=dict)  # against the original
    smallest_gain: float | None = None


class Scanner:
    def __init__(self, model: Inventory, original: Inventory | None) -> None:
        self._model, self._checkpoint, self._report = model, model.checkpoint, ScanReport()
        self._comparison = comparison = Comparison(model, original) if original else None
        # Where the original can tell, it is not guessed what a trained model looks like.
        self._guesses = comparison is None or comparison.is_rotated
        self._unfusable: dict[int, int] = {}  # by layer, the number of experts
        self._mixed: list[int] = []
        self._ignored: list[int] = []

    def scan(self, layers: Sequence[StoredExperts], is_whole: bool, advance: Callable[[int], None]) -> ScanReport:
        """`is_whole`: these are all the layers, and the tensors outside their experts are scanned too."""
        for layer in layers:
            self._scan_layer(layer, advance)
        if is_whole:
            self._scan_others(advance)
        report = self._report
        if self._guesses and any(found.cause in MAY_BE_TRAINED_SO for found in report.deviations):
            report.notes.append("If the model was trained so, `moecheck scan --original MODEL` can tell.")
        if self._comparison:
            self._conclude(self._comparison)
        self._warn()
        report.deviations.sort(key=lambda found: found.layer)
        return report

    def _scan_layer(self, layer: StoredExperts, advance: Callable[[int], None]) -> None:
        summaries: dict[str, dict[int, Summary]] = defaultdict(dict)
        for expert in range(layer.count):
            for name in layer.projections:
                if summary := self._scan_expert_matrix(layer, expert, name):
                    summaries[name][expert] = summary
            advance(1)
        for name, of_projection in summaries.items():
            odd = [*alone.odd_input_scales(of_projection, name)]
            odd += alone.odd_weights(of_projection) if self._guesses else ()
            for expert, problem in odd:
                self._add(layer.number, expert, name, [problem])
        readable = [expert for expert in range(layer.count) if all(expert in summaries[n] for n in layer.projections)]
        if self._comparison:
            self._comparison.start_layer(layer, readable)
            for expert in readable:
                self._comparison.add_expert(layer, expert)
                advance(1)
        self._note_layer(layer, summaries, readable)

    def _scan_expert_matrix(self, layer: StoredExperts, expert: int, name: str) -> Summary | None:
        """None: nothing more can be learnt of it."""
        try:
            key = layer.key(expert, name)
        except DamagedMatrix as damage:
            self._add(layer.number, expert, name, [(Cause.EXPERT_MISSING, damage.problem)])
            return None
        matrix = self._usable(layer.number, expert, name, lambda: layer.read(expert, name))
        if matrix and matrix.scheme is None and (scheme := self._checkpoint.scheme(key)):
            self._add(layer.number, expert, name, [(Cause.LEFT_UNQUANTIZED, f"its configuration says {scheme.name}")])
        return alone.summarize(matrix) if matrix else None

    def _scan_others(self, advance: Callable[[int], None]) -> None:
        checkpoint, named, usable = self._checkpoint, set(self._model.keys.values()), []
        for key in checkpoint.keys:
            if key in self._model.expert_keys:
                continue
            number, name = place(key)
            if not checkpoint.is_quantized(key):
                problem = alone.non_finite(checkpoint.pieces(key), key.endswith("weight"))
                self._add(number, None, name, [problem])
                if not problem and key in named:
                    usable.append(key)
            elif len(checkpoint.stored_shape(key)) <= 2:
                if self._usable(number, None, name, partial(checkpoint.matrix, key)):
                    usable.append(key)
                self._report.other_matrices += 1
            advance(0)
        if self._comparison is None:
            self._report.deviations += self._model.gaps()
            return
        if count := self._comparison.add_others(usable):
            self._report.notes.append(f"{count} tensors outside the experts have no fair test against the original.")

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
        elif comparison.allowance == TUNED:
            report.notes.append(
                f"A quantizer such as GPTQ or AWQ moves weights on purpose, so each matrix may lose {TUNED.matrix:g} "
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
