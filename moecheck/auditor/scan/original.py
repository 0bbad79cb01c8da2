"""Comparing a checkpoint's matrices with an original's, where a quantizer may have moved them on purpose.

Smoothing, as in AWQ and SmoothQuant, moves factors between a norm and the matrices after it, and between up and down.
An expert's output is unchanged exactly if they cancel. So they are found and put into the original, which tests the
output on every input, and leaves the format's own bound in force.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from moecheck.auditor.report import Deviation
from moecheck.auditor.scan.distance import NEAREST, PROBED_ROWS, TUNED, Allowance, Distance, Original, measure
from moecheck.auditor.scan.inventory import Inventory, place
from moecheck.auditor.scan.others import CLOSER, SMOOTHED_BIAS, UNCHANGED, OtherTensors, has_row_factors, row_factors
from moecheck.causes import Cause
from moecheck.errors import UsageError
from moecheck.formats.checkpoint import DamagedMatrix
from moecheck.formats.experts import StoredExperts
from moecheck.formats.matrix import StoredMatrix

PROBED_EXPERTS = 3
ALIKE = 0.9
TUNED_FROM = 1.05  # bounds, in a quarter of the matrices
UNRELATED_FROM = 0.7  # an unrelated matrix is 1.4 away


@dataclass(frozen=True)
class Compared:
    layer: int
    expert: int | None
    name: str
    distance: Distance
    twin: int | None = None  # the original's expert that it resembles instead
    is_smoothed: bool = False


class Comparison:
    def __init__(self, own: Inventory, original: Inventory) -> None:
        self._model, self._checkpoint, self._original = own, own.checkpoint, original.checkpoint
        self._original_model = original
        self._layers = {layer.number: layer for layer in original.layers}
        self._require_same_model(own, original)
        self.is_rotated = bool(self._checkpoint.family and self._checkpoint.family.is_rotated)
        self._others = OtherTensors(own, original, self.is_rotated)
        self._input_factors: Tensor | None = None
        self._first_rows: dict[str, Tensor] = {}  # of the layer's experts, by projection, once a swap is suspected
        self.compared: list[Compared] = []
        self._wrong_biases: list[Deviation] = []

    def has_expert(self, layer: StoredExperts, expert: int) -> bool:
        return layer.number in self._layers and expert < self._layers[layer.number].stored_count

    def start_layer(self, layer: StoredExperts, readable: Sequence[int]) -> None:
        self._first_rows.clear()
        self._input_factors = self._find_input_factors(layer, readable[:PROBED_EXPERTS])
        router, right = _router(self._model, layer), _router(self._original_model, self._layers[layer.number])
        if (key := self._model.router(layer)) and router and right and router.shape == right.shape:
            self._others.judged.add(key)
            factors = self._input_factors
            # A rotation folds the norm into the matrices after it, but a router that it has missed is as it was.
            choices = (factors, None) if self.is_rotated else (factors,)
            first, *others = (self._measure(router, Original(right, columns))[0] for columns in choices)
            distance = next((one for one in others if one.error < UNCHANGED), first)
            self.compared.append(Compared(layer.number, None, "router", distance, is_smoothed=factors is not None))

    def add_expert(self, layer: StoredExperts, expert: int) -> None:
        distances, up_factors = {}, None
        if "gate" in layer.projections:
            distances["gate"] = self._measure_expert(layer, expert, "gate", self._input_factors)[0]
        distances["up"], row_gains = self._measure_expert(layer, expert, "up", self._input_factors)
        distances["down"] = self._measure_expert(layer, expert, "down")[0]
        if not self.is_rotated and has_row_factors(distances["up"], row_gains):
            factors = row_factors(row_gains)
            power = 1 if "gate" in layer.projections else 2  # without a gate, the activation squares up's output
            down = self._measure_expert(layer, expert, "down", factors**-power)[0]
            if down.error < CLOSER * distances["down"].error:
                up_factors = factors
                up = self._measure_expert(layer, expert, "up", self._input_factors, factors)[0]
                distances |= {"up": up, "down": down}
        is_smoothed = self._input_factors is not None or up_factors is not None
        for name, distance in distances.items():
            is_unrelated = distance.error > UNRELATED_FROM and name != "up" and not self.is_rotated
            twin = self._twin(layer, expert, name) if is_unrelated else None
            self.compared.append(Compared(layer.number, expert, name, distance, twin, is_smoothed))
            self._compare_bias(layer, expert, name, up_factors if name == "up" else None)

    def add_others(self, keys: Sequence[str]) -> None:
        """Comes after the experts."""
        for key, fit in self._others.compare(keys):
            number, name = place(key)
            self.compared.append(Compared(number, None, name, fit.distance, is_smoothed=fit.is_smoothed))

    @property
    def other_keys(self) -> set[str]:
        """Of the tensors outside the experts that were compared."""
        return self._others.judged

    @property
    def is_smoothed(self) -> bool:
        return any(each.is_smoothed for each in self.compared)

    @property
    def typical_multiple(self) -> float:
        """How many bounds a quarter of the experts' matrices are off by, at least."""
        multiples = sorted(each.distance.residual / (each.distance.bound or 1) for each in self._of_experts)
        return multiples[len(multiples) * 3 // 4] if multiples else 0.0

    @property
    def is_known_to_be_tuned(self) -> bool:
        if self._checkpoint.family and self._checkpoint.family.is_tuned:
            return True
        smoothed = [each for each in self._of_experts if each.is_smoothed]
        return 2 * len(smoothed) > len(self._of_experts)

    @property
    def allowance(self) -> Allowance:
        """Not every checkpoint says that GPTQ made it, so a loss that its experts share counts as that too."""
        is_stated = bool(self._checkpoint.family and self._checkpoint.family.is_tuned)
        return TUNED if is_stated or self.typical_multiple > TUNED_FROM else NEAREST

    def deviations(self) -> Iterator[Deviation]:
        usual, errors = self.allowance, defaultdict(list)
        for each in self._of_experts if self.is_rotated else ():
            errors[each.layer].append(each.distance.error)
        rotated = {layer for layer, of_layer in errors.items() if median(of_layer) > UNRELATED_FROM}
        for each in self.compared:
            distance = each.distance
            allowance = TUNED if each.is_smoothed else usual  # AWQ also clips what it smooths
            problem = distance.problem_of_size() if self.is_rotated else distance.problem(allowance)
            if each.name == "router" and each.layer in rotated and distance.error < UNRELATED_FROM:
                problem = Cause.WRONG_ROUTING, "its inputs are rotated and it is not, so it picks other experts"
            if problem is None:
                continue
            cause, detail = problem
            if each.twin not in (None, each.expert):
                cause, detail = Cause.EXPERTS_SWAPPED, f"expert {each.expert} holds the weights of {each.twin}"
            if each.name == "router" and each.is_smoothed and not self.is_rotated:
                detail += ", as when smoothing leaves it out"
            found = Deviation(each.layer, "checkpoint", cause, f"{each.name}: {detail}")
            found.experts = [] if each.expert is None else [each.expert]
            if cause == Cause.SCALED:
                found.factor = distance.size if self.is_rotated else distance.gain
            elif cause == Cause.WEIGHTS_DIFFER and distance.error > allowance.matrix * distance.bound:
                found.error, found.limit = distance.error, allowance.matrix * distance.bound
            yield found
        yield from self._wrong_biases
        yield from self._others.deviations

    def expert_errors(self) -> dict[tuple[int, int], float]:
        """By layer and expert, the root mean square of its matrices' relative errors."""
        squares = defaultdict(list)
        for each in () if self.is_rotated else self._of_experts:
            squares[each.layer, each.expert or 0].append(each.distance.error**2)
        return {place: (sum(errors) / len(errors)) ** 0.5 for place, errors in squares.items()}

    @property
    def smallest_gain(self) -> float:
        """A wrong scale of this much on any one matrix of an expert would have shown."""
        limits = (
            each.distance.size_limit if self.is_rotated else each.distance.gain_limit for each in self._of_experts
        )
        return max(limits, default=0.0)

    @property
    def _of_experts(self) -> list[Compared]:
        return [each for each in self.compared if each.expert is not None]

    def _measure_expert(
        self, layer: StoredExperts, expert: int, name: str, columns: Tensor | None = None, rows: Tensor | None = None
    ) -> tuple[Distance, Tensor]:
        original = Original(self._layers[layer.number].read(expert, name), columns, rows)
        return self._measure(layer.read(expert, name), original)

    def _measure(self, matrix: StoredMatrix, original: Original) -> tuple[Distance, Tensor]:
        if matrix.shape != original.matrix.shape:
            raise self._another_model(f"a matrix, {list(original.matrix.shape)} against {list(matrix.shape)}")
        return measure(matrix, original)

    def _compare_bias(self, layer: StoredExperts, expert: int, name: str, factors: Tensor | None) -> None:
        if (right := self._layers[layer.number].bias(expert, name)) is None:
            return
        bias, right = layer.bias(expert, name), right.float() if factors is None else right * factors
        bias = torch.zeros_like(right) if bias is None or bias.shape != right.shape else bias.float()
        error = (bias.norm() - right.norm()).abs() if self.is_rotated else (bias - right).norm()
        if not error <= (UNCHANGED if factors is None else SMOOTHED_BIAS) * right.norm():
            cause, what = (
                (Cause.WEIGHTS_DIFFER, "is not the original's") if bias.any() else (Cause.BIAS_DROPPED, "is gone")
            )
            self._wrong_biases.append(
                Deviation(layer.number, "checkpoint", cause, f"{name}: its bias {what}", experts=[expert])
            )

    def _find_input_factors(self, layer: StoredExperts, probed: Sequence[int]) -> Tensor | None:
        """What smoothing has divided the experts' inputs by, as their norm tells."""
        if not probed or (norm := self._model.expert_norm(layer.number)) is None:
            return None
        key, columns = self._model.tensors[layer.number][norm], layer.read(probed[0], "up").columns
        ratios = [ratio for ratio in self._others.norm_factors(key) if ratio.shape == (columns,)]
        if not ratios:
            return None
        self._others.judged.add(key)

        def misfit(factors: Tensor) -> float:
            name, misfits = layer.projections[0], []
            for expert in probed:
                original = Original(self._layers[layer.number].read(expert, name)[:PROBED_ROWS], factors)
                distance = self._measure(layer.read(expert, name)[:PROBED_ROWS], original)[0]
                misfits.append(abs(distance.size - 1) if self.is_rotated else distance.error)
            return median(misfits)

        return min(ratios, key=misfit)

    def _twin(self, layer: StoredExperts, expert: int, name: str) -> int | None:
        if name not in self._first_rows:
            original = self._layers[layer.number]
            rows = (original.read(other, name)[:PROBED_ROWS].decoded().clone() for other in range(original.count))
            self._first_rows[name] = torch.stack(list(rows)).flatten(1)
        own = layer.read(expert, name)[:PROBED_ROWS].decoded().flatten()
        likeness = torch.cosine_similarity(self._first_rows[name], own[None])
        return int(likeness.argmax()) if likeness.max() > ALIKE else None

    def _require_same_model(self, own: Inventory, original: Inventory) -> None:
        """Other sizes that a checkpoint both states and stores mean another model. All else is a finding."""
        shared = [layer for layer in own.layers if layer.number in self._layers]
        if not shared:
            raise self._another_model("which layers have experts")
        if own.config.get("hidden_size") != original.config.get("hidden_size"):
            raise self._another_model("hidden_size")
        for layer in shared:
            is_as_stated = layer.stated_count in (None, layer.stored_count)
            if is_as_stated and layer.count != self._layers[layer.number].count:
                raise self._another_model(f"the experts of layer {layer.number}")

    def _another_model(self, what: str) -> UsageError:
        return UsageError(
            f"{self._original.name} is not the original of {self._checkpoint.name}: they differ in "
            f"{what}. Name as the original the model that was quantized."
        )


def _router(model: Inventory, layer: StoredExperts) -> StoredMatrix | None:
    with suppress(DamagedMatrix):  # which is reported with the other matrices
        return layer.checkpoint.matrix(key) if (key := model.router(layer)) else None
    return None
