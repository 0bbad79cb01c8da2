"""A run's precision: its dtype, and the formats of its weights, activations and KV cache."""

import re
from collections.abc import Mapping
from typing import Any

PARTS = {"quant": "", "activations": " activations", "kv_cache": " KV cache"}
UNSTATED_BITS = 8


def precision(ran: Mapping[str, Any]) -> str:
    formats = [f"{ran[key]}{label}" for key, label in PARTS.items() if ran.get(key) not in (None, "none")]
    return f"{ran.get('dtype')}" + (f" with {', '.join(formats)}" if formats else "")


def arithmetic(ran: Mapping[str, Any]) -> str:
    """What sets the floors. Quantized weights are the same in every run; quantized activations round anew."""
    bits = [_bits(ran[key]) for key in ("activations", "kv_cache") if ran.get(key)]
    return ran.get("dtype", "float32") if not bits else "4-bit activations" if min(bits) <= 4 else "8-bit activations"


def is_finer(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    def widths(ran: Mapping[str, Any]) -> list[int]:
        return sorted(_bits(ran[key] if ran.get(key) not in (None, "none") else ran.get("dtype")) for key in PARTS)

    return widths(one) > widths(other)


def _bits(name: object) -> int:
    number = re.search(r"\d+", str(name))
    return int(number[0]) if number else UNSTATED_BITS
