"""`quant_method: mxfp8`, as MiniMax M3 has it: e4m3 values, with the exponent of a scale for each 32."""

from collections.abc import Mapping
from typing import Any

from moecheck.formats.fp8 import Fp8
from moecheck.formats.matrix import MXFP8, Unreadable


class Mxfp8(Fp8):
    def __init__(self, stated: Mapping[str, Any]) -> None:
        if algorithm := stated.get("moe_quant_algo"):
            raise Unreadable(f"with MXFP8 attention and {algorithm} experts")
        super().__init__(stated)
        self._scheme = MXFP8
