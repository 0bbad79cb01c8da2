"""A run's precision: its dtype, and the formats of its weights, activations and KV cache."""

import re
from dataclasses import dataclass

from moecheck.compare.limits import ARITHMETICS
from moecheck.config.target import LOCAL_ENGINE
from moecheck.formats.names import format_name
from moecheck.store.ran import Ran
from moecheck.store.snapshot import Manifest

LABELS = ("", " activations", " KV cache")  # in the order of `formats`
UNSTATED_BITS = 8  # the stricter guess

# The mean top-20 KL that a format of the weights may cost. docs/checks.md has the measurements behind these.
CEILINGS = {"int8": 0.1, "fp8": 0.1, "fp8-block": 0.1, "nvfp4": 0.35, "mxfp4": 0.5, "int4": 0.5}
ARITHMETIC_CEILINGS = dict(zip(ARITHMETICS, (2e-4, 0.01, 0.01, 0.05, 0.2, 0.8), strict=True))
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


def formats(ran: Ran) -> tuple[str | None, str | None, str | None]:
    """Of the weights, activations and KV cache, by one name each: a stored snapshot may have a server's spelling."""
    return format_name(ran.quant), format_name(ran.activations), format_name(ran.kv_cache)


def precision(ran: Ran) -> str:
    named = [f"{name}{label}" for name, label in zip(formats(ran), LABELS, strict=True) if name]
    return f"{ran.dtype}" + (f" with {', '.join(named)}" if named else "")


def arithmetic(ran: Ran) -> str:
    """What sets the floors. Quantized weights are the same in every run; quantized activations round anew."""
    bits = [_bits(name) for name in map(format_name, (ran.activations, ran.dense_activations, ran.kv_cache)) if name]
    if not bits:
        return "TF32" if has_tf32(ran) else ran.dtype or "float32"
    return "4-bit activations" if min(bits) <= 4 else "8-bit activations"


def has_tf32(ran: Ran) -> bool:
    """Where no audit tells, a server on a GPU is presumed to: it is Triton's default for fp32."""
    if ran.tf32 is not None:
        return ran.tf32
    return ran.dtype == "float32" and ran.engine != LOCAL_ENGINE and str(ran.device).lower().startswith("cuda")


def gap_between(baseline: Manifest, candidate: Manifest) -> Gap | None:
    """None if the two are of one precision, with the same weights."""
    coarser = _coarser(arithmetic(baseline.ran), arithmetic(candidate.ran))
    weights = [format_name(side.ran.quant) for side in (baseline, candidate)]
    if weights[0] != weights[1] or _have_other_scales(baseline, candidate):
        return Gap(coarser, max(filter(None, weights), key=ceiling, default=None))
    is_alike = precision(baseline.ran) == precision(candidate.ran) and has_tf32(baseline.ran) == has_tf32(candidate.ran)
    return None if is_alike and not differ_in_dense_layers(baseline.ran, candidate.ran) else Gap(coarser)


def differ_in_dense_layers(one: Ran, other: Ran) -> bool:
    """Whether only one has the dense layers' activations quantized. A server is taken to follow its checkpoint."""
    if one.engine == other.engine:
        return one.dense_activations != other.dense_activations
    return arithmetic(one) != arithmetic(other)


def ceiling(quant: str) -> float:
    """A format that is not listed goes by the width in its name."""
    if quant in CEILINGS:
        return CEILINGS[quant]
    return CEILINGS["int8" if _bits(quant) >= MIN_BITS_AS_INT8 else "int4"]


def is_finer(one: Ran, other: Ran) -> bool:
    def widths(ran: Ran) -> list[int]:
        return sorted(_bits(name or ran.dtype) for name in formats(ran))

    return widths(one) > widths(other)


def _have_other_scales(first: Manifest, second: Manifest) -> bool:
    """Each engine quantizes at load in its own way: fp8 has a scale for each tensor in one, and each row in another."""
    return first.ran.engine != second.ran.engine and any(map(_is_quantized_at_load, (first, second)))


def _is_quantized_at_load(side: Manifest) -> bool:
    """Where the engine does not say, it is if --quant was given."""
    if side.ran.quantized_at_load is not None:
        return side.ran.quantized_at_load
    return format_name(str(side.requested.get("quant") or "none")) is not None


def _coarser(first: str, second: str) -> str:
    return max(first, second, key=ARITHMETICS.index)


def _bits(name: object) -> int:
    """The first number in a name, but for the digits of e4m3 and its like."""
    number = re.search(r"\d+", re.sub(r"e\dm\d", "", str(name)))
    return int(number[0]) if number else UNSTATED_BITS
