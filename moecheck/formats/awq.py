"""AWQ's gemm layout: int4 values that are packed along the outputs, with zero points."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.formats.matrix import Family, Scheme, StoredMatrix, Unreadable, quantized
from moecheck.formats.modules import Listed

# A word's nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5 and 7. These are the shifts of outputs 0 to 7.
SHIFTS = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=torch.int32)


class Awq(Family):
    parts = ("qweight", "qzeros", "scales")
    is_tuned = True

    def __init__(self, stated: Mapping[str, Any]) -> None:
        layout, bits, group = str(stated.get("version", "gemm")), stated.get("bits", 4), stated.get("group_size", 128)
        if (layout.lower(), bits) != ("gemm", 4):
            raise Unreadable(f"with int{bits} weights in AWQ's '{layout}' layout")
        self._ignored = Listed(stated.get("modules_to_not_convert"))
        self._scheme = Scheme("int4", group if group > 0 else None, symmetric=not stated.get("zero_point", True))

    def scheme(self, module: str) -> Scheme | None:
        return None if module in self._ignored else self._scheme

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        words = parts["qweight"]
        shape = 8 * words.shape[1], len(words)
        matrix = quantized(scheme, words, lambda rows: _outputs(words, rows), shape, parts["scales"].T)
        return replace(matrix, zero_point=_outputs(parts["qzeros"], matrix.rows))


def _outputs(words: Tensor, rows: Tensor) -> Tensor:
    """[n, words] -> [rows, n], from -8 to 7."""
    return ((words[:, rows // 8] >> SHIFTS.to(words.device)[rows % 8]) & 15).T.float() - 8
