"""GPTQ: integers that are packed along the inputs, with zero points, and perhaps with reordered groups."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.formats.matrix import Family, Scheme, StoredMatrix, Unreadable, quantized, unpack_int32
from moecheck.formats.modules import Regex

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero point less one


class Gptq(Family):
    parts = ("qweight", "qzeros", "scales", "g_idx")
    is_tuned = True

    def __init__(self, stated: Mapping[str, Any]) -> None:
        layout = stated.get("checkpoint_format") or "gptq"
        if layout not in ZERO_OFFSETS:
            raise Unreadable(f"in GPTQ's '{layout}' layout")
        self.zero_offset, self._usual = ZERO_OFFSETS[layout], _scheme(stated)
        self._exceptions = [
            (Regex(re.sub(r"^[+-]:", "", pattern)), None if pattern[:2] == "-:" else _scheme({**stated, **own}))
            for pattern, own in (stated.get("dynamic") or {}).items()
        ]

    def scheme(self, module: str) -> Scheme | None:
        return next((scheme for pattern, scheme in self._exceptions if module in pattern), self._usual)

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        words, bits, half = parts["qweight"], scheme.bits, 2 ** (scheme.bits - 1)
        shape = words.shape[1], len(words) * 32 // bits
        matrix = quantized(scheme, words, lambda rows: unpack_int32(words[:, rows].T, bits), shape, parts["scales"].T)
        zero_point = (unpack_int32(parts["qzeros"], bits).T + half + self.zero_offset) % (2 * half) - half
        return replace(matrix, zero_point=zero_point, group_of_column=reordered_groups(matrix, parts.get("g_idx")))


def reordered_groups(matrix: StoredMatrix, g_idx: Tensor | None) -> Tensor | None:
    """None if the columns are in their groups' order."""
    assert matrix.scheme is not None
    in_order = torch.arange(matrix.columns, device=matrix.codes.device) // (matrix.scheme.group or matrix.columns)
    if g_idx is None or torch.equal(g_idx.long(), in_order):
        return None
    if not torch.equal(g_idx.long().sort().values, in_order):
        raise ValueError("its g_idx does not put each column into a group")
    return g_idx.long()


def _scheme(stated: Mapping[str, Any]) -> Scheme:
    bits, group = stated.get("bits", 4), stated.get("group_size", -1)
    if bits not in (4, 8):
        raise Unreadable(f"with int{bits} weights")
    return Scheme(f"int{bits}", group if group > 0 else None, symmetric=stated.get("sym", True))
