"""Comparing the tensors outside the routed experts with the original's.

Smoothing moves factors from a norm into the matrices after it, from v to o, and from up to down. They are put into the
original where they belong, so they excuse no other tensor.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.auditor.scan.distance import PROBED_ROWS, Distance, Original, measure
from moecheck.auditor.scan.inventory import EMBEDDINGS, HEAD, OF_AN_EXPERT, Inventory, deviation_in
from moecheck.causes import Cause
from moecheck.formats.config import stated_size

UNCHANGED = 0.01  # more than saving in 16 bits does
SMOOTHED_BIAS = 0.1  # its factors are fitted to rounded weights
ROTATED_SIZE = 0.05  # SpinQuant also centres the embeddings
MIN_SMOOTHING = 0.2  # the spread of a matrix's rows' gains, as a share of its error, from which smoothing is tried
CLOSER, TIE_BREAK = 0.9, 0.01
MIN_ROW_FACTOR, MAX_NORM_FACTOR = 1e-6, 1e6
# By a matrix, those whose last rows may be its inputs, with nothing between that a factor would change.
SOURCES = {
    "o_proj": ("v_proj", "qkv_proj"),
    "out_proj": ("v_proj",),
    "down_proj": ("up_proj", "gate_up_proj"),
    "w2": ("w3",),
    "output_linear": ("input_linear",),
}


@dataclass(frozen=True)
class Fit:
    """A matrix beside its original, with the factors that were found in it."""

    distance: Distance
    row_gains: Tensor
    columns: Tensor | None = None
    rows: Tensor | None = None

    @property
    def is_smoothed(self) -> bool:
        return self.columns is not None or self.rows is not None


class OtherTensors:
    def __init__(self, own: Inventory, original: Inventory, is_rotated: bool) -> None:
        self._model, self._checkpoint, self._original = own, own.checkpoint, original.checkpoint
        self._is_rotated = is_rotated
        self._key_of = {
            key: original.tensors[number][name]
            for number, tensors in own.tensors.items()
            for name, key in tensors.items()
            if name in original.tensors[number]
        }
        head, right = own.tensors[NO_LAYER].get(HEAD), original.tensors[NO_LAYER]
        if head and HEAD not in right and EMBEDDINGS in right:  # the quantizer has untied it
            self._key_of[head] = right[EMBEDDINGS]
        self.deviations: list[Deviation] = []
        self.judged: set[str] = set()

    def norm_factors(self, key: str) -> list[Tensor]:
        """What smoothing may have divided a norm's output by. Empty if the norm is as it was."""
        if not self._has_same_shape(key) or self._has_same_values(key):
            return []
        before, after = self._original.tensor(self._key_of[key]).float(), self._checkpoint.tensor(key).float()
        # Some norms multiply by one more than their weight. Where that is not known, either may be so.
        is_zero_centered = self._model.spec.has_zero_centered_norms and key.endswith("layernorm.weight")
        offsets = (1,) if is_zero_centered else (0, 1)
        ratios = [(before + offset) / (after + offset) for offset in offsets]
        return [ratio.nan_to_num(1, MAX_NORM_FACTOR, -MAX_NORM_FACTOR) for ratio in ratios]

    def compare(self, keys: Sequence[str]) -> Iterator[tuple[str, Fit]]:
        """Yields the matrices that a format's bound must judge, and judges the rest."""
        wanted = set(keys) & self._key_of.keys()
        for number, tensors in list(self._model.tensors.items()):
            yield from self._compare_layer(number, {name: key for name, key in tensors.items() if key in wanted})
        for key in sorted(set(keys) - wanted):
            if key.endswith("_proj.bias") and self._model.locate(key) and not OF_AN_EXPERT.search(key):
                self._judge_new_bias(key)
        yield from self._compare_towers([key for key in keys if self._model.locate(key) is None])

    def _compare_towers(self, keys: Sequence[str]) -> Iterator[tuple[str, Fit]]:
        """A vision tower's tensors, or a drafter's. Where factors would lie in those is not known."""
        shared = [key for key in keys if key in self._original.keys]
        self._key_of |= {key: key for key in shared}
        has_changed_norms = any(self._is_norm(key) and self.norm_factors(key) for key in shared)
        may_be_smoothed = has_changed_norms and any(map(self._checkpoint.is_quantized, shared))
        if not (self._is_rotated or may_be_smoothed):
            for key in shared:
                yield from self._compare_layer(NO_LAYER, {key: key})

    def _compare_layer(self, number: int, tensors: Mapping[str, str]) -> Iterator[tuple[str, Fit]]:
        taken = {name for name, key in tensors.items() if key in self.judged}  # by the experts
        tensors = {name: key for name, key in tensors.items() if self._require_same_shape(key)}
        norms = {name: self.norm_factors(key) for name, key in tensors.items() if self._is_norm(key)}
        changed = {name: factors for name, factors in norms.items() if factors}
        matrices = {name: key for name, key in tensors.items() if self._is_matrix(key) and name not in taken}

        found = {name: self._input_factors(number, name, key, changed) for name, key in matrices.items()}
        taken |= {norm for norm, _ in found.values() if norm}

        fits = {}
        for name, key in matrices.items():
            columns, norm = found[name][1], self._model.input_norm(number, name)
            if columns is None and norm in changed and norm in taken:  # every matrix after it must have followed
                columns = next((each for each in changed[norm] if len(each) == self._checkpoint.shape(key)[1]), None)
            if columns is not None or self._is_quantized(key) or not self._has_same_values(key):
                fits[name] = self._fit(key, columns)
        if not self._is_rotated:
            for name in list(fits):
                fits |= self._fit_pair(number, name, matrices, fits)

        for name, key in tensors.items():
            if name in changed and name not in taken:
                self._differs(key, "it has changed, and no matrix makes up for that")
            elif name in fits:
                yield from self._judge_matrix(key, fits[name])
            elif name not in matrices and name not in norms and name not in taken:
                owner = name.removesuffix("bias") + "weight"
                self._judge_other(key, fits.get(owner), changed.get(owner, []))
        self.judged.update(tensors.values())

    def _input_factors(
        self, number: int, name: str, key: str, changed: Mapping[str, list[Tensor]]
    ) -> tuple[str | None, Tensor | None]:
        """The changed norm that this matrix makes up for, and its factors. Its own norm, where that is known."""
        if not changed or name == EMBEDDINGS:
            return None, None
        own_norm = self._model.input_norm(number, name)
        matrix, right = self._checkpoint.matrix(key), self._original.matrix(self._key_of[key])
        choices: list[tuple[str | None, Tensor | None]] = [
            (norm, columns)
            for norm, factors in changed.items()
            for columns in factors
            if own_norm in (None, norm) and len(columns) == matrix.columns
        ]
        module, _, leaf = name.removesuffix(".weight").rpartition(".")
        if leaf in SOURCES:  # its inputs come from inside its module
            choices = [(norm, columns) for norm, columns in choices if str(norm).startswith(f"{module}.")]
        if not choices:
            return None, None
        rows = slice(None) if self._is_rotated else slice(PROBED_ROWS)

        def misfit(choice: tuple[str | None, Tensor | None]) -> float:
            distance, gains = measure(matrix[rows], Original(right[rows], choice[1]))
            if self._is_rotated:
                return abs(distance.size - 1)
            # The rows may have factors of their own, so the error without those counts most.
            rescaled = measure(matrix[rows], Original(right[rows], choice[1], row_factors(gains)))[0]
            return rescaled.error + TIE_BREAK * min(distance.error, 1)

        return min([(None, None), *choices], key=misfit)

    def _fit(self, key: str, columns: Tensor | None = None, rows: Tensor | None = None) -> Fit:
        original = Original(self._original.matrix(self._key_of[key]), columns, rows)
        return Fit(*measure(self._checkpoint.matrix(key), original), columns, rows)

    def _fit_pair(self, number: int, name: str, keys: Mapping[str, str], fits: Mapping[str, Fit]) -> dict[str, Fit]:
        """Both again, if factors have moved between this matrix's columns and its source's rows."""
        module, _, leaf = name.removesuffix(".weight").rpartition(".")
        source = next((key for each in SOURCES.get(leaf, ()) if (key := f"{module}.{each}.weight") in fits), None)
        if source is None or not has_row_factors(fits[source].distance, fits[source].row_gains):
            return {}
        rows, width = row_factors(fits[source].row_gains), self._checkpoint.matrix(keys[name]).columns
        rows[:-width] = 1
        columns = 1 / rows[-width:]
        if len(columns) < width:  # several heads share each value head
            kv_heads = stated_size(self._model.config, ["num_key_value_heads"], number) or 1
            if width % len(columns) or len(columns) % kv_heads:
                return {}
            columns = columns.view(kv_heads, -1).repeat_interleave(width // len(columns), dim=0).flatten()
        if source.endswith(".up_proj.weight") and f"{module}.gate_proj.weight" not in keys:
            columns = columns.square()  # as its activation is
        fit = self._fit(keys[name], columns)
        if fit.distance.error >= CLOSER * fits[name].distance.error:
            return {}
        return {name: fit, source: self._fit(keys[source], fits[source].columns, rows)}

    def _judge_matrix(self, key: str, fit: Fit) -> Iterator[tuple[str, Fit]]:
        if self._is_quantized(key):
            yield key, fit
        elif self._is_rotated:
            if not abs(fit.distance.size - 1) <= ROTATED_SIZE:
                self._differs(key, f"its norm is {fit.distance.size:.3g} times the original's")
        elif fit.is_smoothed:
            yield key, fit
        else:
            self._differs(key, "it is not quantized, and is not the original's")

    def _judge_other(self, key: str, matrix: Fit | None, norm_factors: Sequence[Tensor]) -> None:
        """A bias moves with the matrix or the norm that it belongs to."""
        if self._has_same_values(key):
            return
        own, right = self._checkpoint.tensor(key).float(), self._original.tensor(self._key_of[key]).float()
        moved = [right / factors for factors in norm_factors]
        if matrix and matrix.rows is not None:
            moved.append(right * matrix.rows)
        if any((own - each).norm() <= SMOOTHED_BIAS * each.norm() for each in moved):
            return
        if self._is_rotated and key.endswith("_proj.bias") and abs(own.norm() / right.norm() - 1) <= UNCHANGED:
            return
        self._differs(key, "it is not quantized, and is not the original's")

    def _judge_new_bias(self, key: str) -> None:
        """Some of GPTQ's and AWQ's writers give every matrix a bias of zeros."""
        self.judged.add(key)
        if self._checkpoint.tensor(key).any():
            self._differs(key, "the original has none")

    def _is_norm(self, key: str) -> bool:
        return key.endswith(".weight") and not self._is_quantized(key) and len(self._checkpoint.stored_shape(key)) == 1

    def _is_matrix(self, key: str) -> bool:
        return self._is_quantized(key) or (key.endswith(".weight") and len(self._checkpoint.stored_shape(key)) == 2)

    def _is_quantized(self, key: str) -> bool:
        return self._checkpoint.is_quantized(key) or self._original.is_quantized(self._key_of[key])

    def _require_same_shape(self, key: str) -> bool:
        if self._has_same_shape(key):
            return True
        own, right = self._checkpoint.shape(key), self._original.shape(self._key_of[key])
        self.deviations.append(deviation_in(key, Cause.WRONG_SHAPE, f"it is {list(own)}, and not {list(right)}"))
        self.judged.add(key)
        return False

    def _has_same_shape(self, key: str) -> bool:
        return key in self._key_of and self._checkpoint.shape(key) == self._original.shape(self._key_of[key])

    def _has_same_values(self, key: str) -> bool:
        return all(
            torch.allclose(own.float(), theirs.float(), rtol=UNCHANGED, atol=1e-6)
            for own, theirs in zip(self._checkpoint.pieces(key), self._original.pieces(self._key_of[key]), strict=True)
        )

    def _differs(self, key: str, detail: str) -> None:
        self.deviations.append(deviation_in(key, Cause.WEIGHTS_DIFFER, detail))


def has_row_factors(distance: Distance, row_gains: Tensor) -> bool:
    return bool((row_gains - 1).square().mean().sqrt() > MIN_SMOOTHING * distance.error)


def row_factors(row_gains: Tensor) -> Tensor:
    return row_gains.where(row_gains.abs() > MIN_ROW_FACTOR, 1)
