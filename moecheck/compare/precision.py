"""A run's precision: its dtype, and the formats of its weights, activations and KV cache."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moecheck.compare.limits import ARITHMETICS
from moecheck.config.target import LOCAL_ENGINE
from moecheck.formats.names import format_name
from moecheck.store.snapshot import Manifest

PARTS = {"quant": "", "activations": " activations", "kv_cache": " KV cache"}
UNSTATED_BITS = 8  # the stricter guess

# The mean top-20 KL that a format of the weights may cost. docs/checks.md has the measurements behind these.
CEILINGS = {"int8": 0.1, "fp8": 0.1, "fp8-block": 0.1, "nvfp4": 0.35, "mxfp4": 0.5, "int4": 0.5}
MIN_BITS_AS_INT8 = 6


@dataclass(frozen=True)
class Gap:
    """What sets the limits between two runs that do not round alike."""

    arithmetic: str  # the coarser side's
    weights: str | None = None  # the lossier side's format, if the weights differ

    @property
    def coarsest(self) -> str:
        """The column of the limits' tables. Weights that differ count as activations of their width."""
        if self.weights is None:
            return self.arithmetic
        is_8_bit = _bits(self.weights) >= MIN_BITS_AS_INT8
        return _coarser(self.arithmetic, "8-bit activations" if is_8_bit else "4-bit activations")


def precision(ran: Mapping[str, Any]) -> str:
    formats = [f"{name}{label}" for key, label in PARTS.items() if (name := _format(ran, key))]
    return f"{ran.get('dtype')}" + (f" with {', '.join(formats)}" if formats else "")


def arithmetic(ran: Mapping[str, Any]) -> str:
    """What sets the floors. Quantized weights are the same in every run; quantized activations round anew."""
    bits = [_bits(name) for key in ("activations", "kv_cache") if (name := _format(ran, key))]
    if not bits:
        return ran.get("dtype", "float32")
    return "4-bit activations" if min(bits) <= 4 else "8-bit activations"


def gap_between(baseline: Manifest, candidate: Manifest) -> Gap | None:
    """None if the two are of one precision, with the same weights."""
    coarser = _coarser(arithmetic(baseline.ran), arithmetic(candidate.ran))
    formats = [_format(side.ran, "quant") for side in (baseline, candidate)]
    if formats[0] != formats[1] or _have_other_scales(baseline, candidate):
        return Gap(coarser, max(filter(None, formats), key=ceiling, default=None))
    return None if precision(baseline.ran) == precision(candidate.ran) else Gap(coarser)


def ceiling(quant: str) -> float:
    """A format that is not listed goes by the width in its name."""
    if quant in CEILINGS:
        return CEILINGS[quant]
    return CEILINGS["int8" if _bits(quant) >= MIN_BITS_AS_INT8 else "int4"]


def is_finer(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    def widths(ran: Mapping[str, Any]) -> list[int]:
        return sorted(_bits(_format(ran, key) or ran.get("dtype")) for key in PARTS)

    return widths(one) > widths(other)


def _have_other_scales(first: Manifest, second: Manifest) -> bool:
    """No server has the weights that moecheck quantized at load: its fp8, say, has a scale for each tensor."""
    local = [side for side in (first, second) if side.ran.get("engine") == LOCAL_ENGINE]
    return len(local) == 1 and _format(local[0].requested, "quant") is not None


def _format(ran: Mapping[str, Any], key: str) -> str | None:
    """Stored snapshots may have a server's own spelling."""
    return format_name(str(ran.get(key) or "none"))


def _coarser(first: str, second: str) -> str:
    return max(first, second, key=ARITHMETICS.index)


def _bits(name: object) -> int:
    """The first number in a name, but for the digits of e4m3 and its like."""
    number = re.search(r"\d+", re.sub(r"e\dm\d", "", str(name)))
    return int(number[0]) if number else UNSTATED_BITS
