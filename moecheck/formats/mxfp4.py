"""gpt-oss's MXFP4: a layer's experts in one tensor of blocks, and one of their exponents."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from moecheck.formats.matrix import Family, Scheme, StoredMatrix, unpacked_or_fp4
from moecheck.formats.modules import Listed


class Mxfp4(Family):
    stacked_parts = {"blocks": "blocks", "scales": "scales"}

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self._ignored = Listed(stated.get("modules_to_not_convert"))

    def scheme(self, module: str) -> Scheme | None:
        return Scheme("mxfp4", 32) if ".experts." in module and module not in self._ignored else None

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        return unpacked_or_fp4(scheme, parts["blocks"].flatten(1), parts["scales"])
