"""Static scales for inputs and for the KV cache, beside the activations that the weights would give.

A norm's output is a vector of unit root mean square times the norm's weight. That fixes its typical value and bounds
its largest. A matrix after the norm turns it into outputs of a size that the matrix's rows tell.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.auditor.scan.alone import PLAUSIBLE_PEAKS, Summary
from moecheck.auditor.scan.inventory import KV_SCALE, Inventory, deviation_in, place
from moecheck.causes import Cause
from moecheck.formats.activations import FP8_MAX

# A scale's amax, in typical values of its input. docs/scan.md has what Granite's calibration gives.
MIN_AFTER_NORM = 0.25
MIN_AFTER_MATRIX = 0.05
MODEL_MEDIAN_RANGE = 0.3, 3000.0  # after a matrix; massive activations are in too few layers to move a median
MAX_HEADROOM = 8  # over the largest value that a norm can give
MAX_KV_RATIO = 20_000  # from here, typical values are subnormal in fp8


@dataclass(frozen=True)
class NormOutput:
    weight: Tensor
    typical: float
    largest: float


class StaticScales:
    def __init__(self, model: Inventory) -> None:
        self._model, self._checkpoint = model, model.checkpoint
        self.deviations: list[Deviation] = []
        self.unjudged = 0  # input scales whose inputs cannot be estimated
        self._ratios: dict[str, list[tuple[int, float]]] = defaultdict(list)  # by kind of matrix, with their layers

    def norm_output(self, layer: int, name: str | None) -> NormOutput | None:
        if name is None or not self._checkpoint.family:
            return None
        stored = self._checkpoint.tensor(self._model.tensors[layer][name]).float()
        if stored.ndim != 1 or not len(stored) or not stored.isfinite().all():
            return None
        weight = stored + 1 if self._model.spec.has_zero_centered_norms else stored
        # Both ways of applying the weight are allowed for, since the list of zero-centered models may lack one.
        typical = min(weight.abs().median(), (stored + 1).abs().median())
        largest = max(stored.abs().amax(), (stored + 1).abs().amax()) * math.sqrt(len(weight))
        return NormOutput(weight, float(typical), float(largest))

    def add_expert(self, layer: int, expert: int, norm: NormOutput | None, matrices: Mapping[str, Summary]) -> None:
        """`matrices` are by projection."""
        for name, summary in matrices.items():
            if name == "down":
                self._after_matrix(layer, expert, name, summary, self._inner_size(matrices))
            else:
                self._after_norm(layer, expert, name, summary, norm)

    def add_others(self, summaries: Mapping[str, Summary]) -> None:
        """By key, the matrices outside the routed experts."""
        for number, tensors in list(self._model.tensors.items()):
            found = {name: summaries[key] for name, key in tensors.items() if key in summaries}
            for name, summary in found.items():
                module, _, leaf = name.removesuffix(".weight").rpartition(".")
                shown = place(tensors[name])[1]
                if leaf == "down_proj":
                    first = {
                        role: found[key] for role in ("gate", "up") if (key := f"{module}.{role}_proj.weight") in found
                    }
                    self._after_matrix(number, None, shown, summary, self._inner_size(first))
                elif leaf == "o_proj":
                    values = found.get(f"{module}.v_proj.weight") or found.get(f"{module}.kv_b_proj.weight")
                    self._after_matrix(number, None, shown, summary, values.output_size if values else None)
                elif summary.input_peak:
                    norm = self.norm_output(number, self._model.input_norm(number, name))
                    self._after_norm(number, None, shown, summary, norm)

    def judge_medians(self) -> None:
        """Only for a whole model."""
        least, most = MODEL_MEDIAN_RANGE
        wrong = {deviation.layer for deviation in self.deviations}
        for name, ratios in self._ratios.items():
            typical = median(ratio for _, ratio in ratios)
            if least <= typical <= most:
                continue
            detail = f"the model's median one is for inputs up to {typical:.2g} times their typical size"
            for layer in sorted({layer for layer, _ in ratios} - wrong):
                self._add(layer, None, name, detail)

    def _after_norm(self, layer: int, expert: int | None, name: str, summary: Summary, norm: NormOutput | None) -> None:
        if not (amax := summary.input_peak):
            return
        if norm is None or len(norm.weight) != summary.shape[1]:
            self.unjudged += 1
        elif amax < MIN_AFTER_NORM * norm.typical:
            self._add(
                layer, expert, name, f"it clips at {amax:.2g}, and its norm gives values around {norm.typical:.2g}"
            )
        elif amax > MAX_HEADROOM * norm.largest and not summary.has_unit_input_scale:
            self._add(
                layer, expert, name, f"it is for inputs up to {amax:.2g}, and its norm gives under {norm.largest:.2g}"
            )

    def _after_matrix(self, layer: int, expert: int | None, name: str, summary: Summary, typical: float | None) -> None:
        if not (amax := summary.input_peak):
            return
        if not typical:
            self.unjudged += 1
        elif amax < MIN_AFTER_MATRIX * typical:
            self._add(layer, expert, name, f"it clips at {amax:.2g}, and the weights give values around {typical:.2g}")
        elif not summary.has_unit_input_scale:
            self._ratios[name].append((layer, amax / typical))

    def _inner_size(self, mlp: Mapping[str, Summary]) -> float | None:
        """The typical input of down. An activation lets about half of the gate through."""
        up = mlp["up"].output_size if "up" in mlp else None
        gate = mlp["gate"].output_size if "gate" in mlp else up  # without a gate, up is squared
        if not up or not gate:
            return None
        limit = self._model.config.get("swiglu_limit")
        if isinstance(limit, int | float) and limit > 0:
            gate, up = min(gate, limit), min(up, limit)
        return gate * up / 2

    def _add(self, layer: int, expert: int | None, name: str, detail: str) -> None:
        experts = [] if expert is None else [expert]
        found = Deviation(layer, "checkpoint", Cause.BAD_INPUT_SCALE, f"{name}: {detail}", experts=experts)
        self.deviations.append(found)


def kv_scales(model: Inventory) -> dict[int, dict[str, str]]:
    """Their keys, by layer and by what they scale: q, k, v, kv or prob."""
    scales: dict[int, dict[str, str]] = defaultdict(dict)
    for key in model.checkpoint.keys:
        if key.endswith("_scale") and (match := KV_SCALE.search(key)) and (found := model.locate(key)):
            scales[found[0]][match[1]] = key
    scales.pop(NO_LAYER, None)
    return scales


def wrong_kv_scales(model: Inventory, summaries: Mapping[str, Summary]) -> Iterator[Deviation]:
    scales = kv_scales(model)
    for number, keys in scales.items():
        for letter, other in ("kv", "vk"):
            if letter in keys and other not in keys and "self_attn.kv_b_proj.weight" not in model.tensors[number]:
                yield deviation_in(keys[letter], Cause.BAD_KV_SCALE, f"it has no {other}_scale beside it")
        for letter, key in keys.items():
            scale = model.checkpoint.tensor(key).float()
            if problem := _wrong_kv_scale(scale, _typical_kv(model, summaries, number, letter)):
                yield deviation_in(key, Cause.BAD_KV_SCALE, problem)


def _typical_kv(model: Inventory, summaries: Mapping[str, Summary], layer: int, letter: str) -> float | None:
    """None where a norm after the projection sets the size, or where the cache holds a latent vector."""
    tensors = model.tensors[layer]
    is_normed = model.config.get("use_qk_norm") or any(re.search(r"attn\..*norm", name) for name in tensors)
    if is_normed and (letter != "v" or str(model.config.get("model_type")).startswith("gemma")):
        return None
    summary = summaries.get(tensors.get(f"self_attn.{letter}_proj.weight", ""))
    return summary.output_size if summary else None


def _wrong_kv_scale(scale: Tensor, typical: float | None) -> str | None:
    if not scale.numel():
        return "it is empty"
    least, most = PLAUSIBLE_PEAKS
    for value in map(float, torch.stack(scale.aminmax())):
        amax = value * FP8_MAX
        if not least < amax < most:
            return f"it is {value:.3g}"
        if not typical or value == 1:  # 1 is what engines use when there is none
            continue
        if not MIN_AFTER_MATRIX * typical <= amax <= MAX_KV_RATIO * typical:
            return f"it is for values up to {amax:.2g}, and the weights give values around {typical:.2g}"
    return None
