"""Comparing the tensors outside the routed experts with the original's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.auditor.scan.distance import PROBED_ROWS, Original, measure
from moecheck.auditor.scan.inventory import Inventory, place
from moecheck.causes import Cause
from moecheck.formats.matrix import StoredMatrix

UNCHANGED = 0.01  # more than saving in 16 bits does


class OtherTensors:
    def __init__(self, own: Inventory, original: Inventory) -> None:
        self._checkpoint, self._original = own.checkpoint, original.checkpoint
        self._key_of = {key: original.keys[name] for name, key in own.keys.items() if name in original.keys}
        self.deviations = list(own.lacks(original))

    def norm_factors(self, key: str) -> list[Tensor]:
        """What smoothing may have divided a norm's output by. Empty if the norm is as it was."""
        if not self._is_comparable(key) or self._has_same_values(key):
            return []
        before, after = self._original.tensor(self._key_of[key]).float(), self._checkpoint.tensor(key).float()
        # Some norms multiply by their weight, and some by one more than it.
        return [((before + one) / (after + one)).nan_to_num(1, 1, 1) for one in (0, 1)]

    def unmoved(self, keys: Sequence[str], are_experts_smoothed: bool) -> list[str]:
        """Those that have a fair test. Smoothing also moves factors between two matrices, and no norm shows those."""
        smoothed = self._smoothed_layers(keys)
        if are_experts_smoothed or smoothed:
            keys = [key for key in keys if place(key)[0] == NO_LAYER and NO_LAYER not in smoothed]
        return [key for key in keys if self._key_of.get(key, key) in self._original.keys]

    def compare(self, keys: Sequence[str]) -> Iterator[tuple[str, StoredMatrix, StoredMatrix]]:
        """Judges the unquantized tensors, and yields the others, each with its original."""
        for key in keys:
            right = self._key_of.get(key, key)
            if self._checkpoint.is_quantized(key) or self._original.is_quantized(right):
                yield key, self._checkpoint.matrix(key), self._original.matrix(right)
            elif not (self._is_comparable(key) and self._has_same_values(key)):
                self._differs(key, "it is not quantized, and is not the original's")

    def _smoothed_layers(self, keys: Sequence[str]) -> set[int]:
        """Those with a changed norm. A matrix of the same layer must have taken its factors."""
        matrices, changed = defaultdict(list), {}
        for key in keys:
            rank = len(self._checkpoint.stored_shape(key))
            if rank == 2 and key in self._key_of:
                matrices[place(key)[0]].append(key)
            elif rank == 1 and key.endswith(".weight") and (factors := self.norm_factors(key)):
                changed[key] = factors
        for key, factors in changed.items():
            if not any(self._has_taken(matrix, factors) for matrix in matrices[place(key)[0]]):
                self._differs(key, "it has changed, and no matrix makes up for that")
        return {place(key)[0] for key in changed}

    def _has_taken(self, key: str, factors: Sequence[Tensor]) -> bool:
        matrix, right = self._checkpoint.matrix(key), self._original.matrix(self._key_of[key])
        if matrix.shape != right.shape or matrix.columns != len(factors[0]):
            return False
        originals = (Original(right[:PROBED_ROWS], columns) for columns in (None, *factors))
        plain, *smoothed = (measure(matrix[:PROBED_ROWS], original)[0].error for original in originals)
        return min(smoothed) < plain

    def _is_comparable(self, key: str) -> bool:
        right = self._key_of.get(key)
        return right is not None and self._checkpoint.stored_shape(key) == self._original.stored_shape(right)

    def _has_same_values(self, key: str) -> bool:
        return all(
            torch.allclose(own.float(), theirs.float(), rtol=UNCHANGED, atol=1e-6)
            for own, theirs in zip(self._checkpoint.pieces(key), self._original.pieces(self._key_of[key]), strict=True)
        )

    def _differs(self, key: str, detail: str) -> None:
        number, name = place(key)
        self.deviations.append(Deviation(number, "checkpoint", Cause.WEIGHTS_DIFFER, f"{name}: {detail}"))
