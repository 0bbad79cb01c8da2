"""What servers do to a checkpoint's weights as they load them. Each is a rounding of a correct engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moecheck.auditor.rounding import REQUANTIZED, fp8_with_power_of_two_scales
from moecheck.errors import Unsupported
from moecheck.formats.activations import ACTIVATION_FORMATS, FP8_MAX, MIN_SCALE, ActivationFormat, Scaling, nearest_fp8
from moecheck.formats.matrix import Scheme, StoredMatrix
from moecheck.formats.weights import WEIGHT_FORMATS

FP8, INT8 = ACTIVATION_FORMATS["fp8"], ACTIVATION_FORMATS["int8"]
INT4_MAGNITUDE = 8
# Of the scale and of its product with a stored value. vLLM and SGLang dequantize in fp16.
DEQUANTIZING_DTYPES = ((torch.float16, torch.float16), (torch.float32, torch.float16), (torch.float32, torch.float32))

Matrices = Sequence[StoredMatrix]  # gate and up, or one alone
Weights = Callable[[Matrices, bool], Tensor]  # told whether it is the down matrix; gives one matrix, in fp32


@dataclass(frozen=True)
class Conversion:
    words: str
    variants: Sequence[Weights]  # that differ only in how they break ties


@dataclass(frozen=True)
class Arithmetic:
    """How a quantizer divides.

    Weights of 16 bits often lie midway between two steps, where the quotient's last bit decides. In Granite, that moves
    a whole expert's output by 6%.
    """

    inverts_largest: bool = False  # it multiplies by the reciprocal, as torch does on a GPU
    inverts_scale: bool = False
    dtype: torch.dtype = torch.float32

    def round_trip(self, weight: Tensor, peak: Tensor, quant_format: ActivationFormat = FP8) -> Tensor:
        """`peak` becomes the format's largest value."""
        largest = torch.full_like(peak, quant_format.largest)
        scale = peak * largest.reciprocal() if self.inverts_largest else peak / largest
        return self.with_scale(weight, scale.to(self.dtype).float(), quant_format)

    def with_scale(self, weight: Tensor, scale: Tensor, quant_format: ActivationFormat = FP8) -> Tensor:
        scale, largest = scale.clamp(min=MIN_SCALE), quant_format.largest
        quotient = weight * scale.reciprocal() if self.inverts_scale else weight / scale
        return quant_format.nearest(quotient.to(self.dtype).float().clamp(-largest, largest)) * scale


ARITHMETICS = (
    *(Arithmetic(largest, scale) for largest in (False, True) for scale in (False, True)),
    Arithmetic(dtype=torch.bfloat16),
)
Quantizer = Callable[[Arithmetic, Tensor], Tensor]


def _as_stored(matrices: Matrices, is_down: bool) -> Tensor:
    return torch.cat([matrix.decoded() for matrix in matrices])


AS_STORED = Conversion("", [_as_stored])


def conversions(stored: StoredMatrix, weights: str | None, activations: str | None, shards: int) -> list[Conversion]:
    """The usual one first. `weights` and `activations` are the formats that the kernel was built for."""
    scheme = stored.scheme
    if scheme is None:
        return _at_load(weights, shards) if weights else [AS_STORED]
    if scheme.name == "fp8-block":
        return [AS_STORED, Conversion(REQUANTIZED.words, [_of_scheme(scheme, _power_of_two_blocks)])]
    if scheme.name == "fp8" and stored.scale.numel() == 1:
        variants = [_of_scheme(scheme, partial(_one_scale, *dtypes)) for dtypes in DEQUANTIZING_DTYPES]
        return [AS_STORED, Conversion("gate and up quantized again to one scale", variants)]
    if scheme.name == "int4" and activations == "fp8":
        return [AS_STORED, Conversion("group scales and scaled weights in fp8", [_of_scheme(scheme, _int4_in_fp8)])]
    return [AS_STORED]


def _at_load(weights: str, shards: int) -> list[Conversion]:
    if weights not in AT_LOAD:
        raise Unsupported(
            f"the server quantizes the experts to {weights} as it loads them, which the oracle cannot follow"
        )
    lead = f"weights quantized at load to {weights}, with"
    return [
        Conversion(
            f"{lead} {words}{' in each shard' if pieces > 1 else ''}",
            [partial(_by_shard, partial(quantize, arithmetic), pieces) for arithmetic in ARITHMETICS],
        )
        for pieces in sorted({1, shards})
        for words, quantize in AT_LOAD[weights].items()
    ]


def _by_shard(quantize: Callable[[Tensor], Tensor], shards: int, matrices: Matrices, is_down: bool) -> Tensor:
    """A rank holds some of down's columns, or the same rows of gate and of up as one matrix."""
    decoded = [matrix.decoded() for matrix in matrices]
    if is_down:
        return torch.cat([quantize(piece) for piece in decoded[0].chunk(shards, dim=1)], dim=1)
    by_shard = zip(*(matrix.chunk(shards) for matrix in decoded), strict=True)
    rounded = [quantize(torch.cat(pieces)).chunk(len(decoded)) for pieces in by_shard]
    return torch.cat([piece for pieces in zip(*rounded, strict=True) for piece in pieces])


def _of_scheme(scheme: Scheme, convert: Callable[[Matrices], Tensor]) -> Weights:
    """A checkpoint may mix schemes within one expert."""

    def weights(matrices: Matrices, is_down: bool) -> Tensor:
        is_alike = all(matrix.scheme == scheme for matrix in matrices)
        return convert(matrices) if is_alike else _as_stored(matrices, is_down)

    return weights


def _power_of_two_blocks(matrices: Matrices) -> Tensor:
    return torch.cat([fp8_with_power_of_two_scales(matrix.decoded()) for matrix in matrices])


def _one_scale(scale_dtype: torch.dtype, product_dtype: torch.dtype, matrices: Matrices) -> Tensor:
    if len(matrices) == 1:
        return matrices[0].decoded()
    scales = [matrix.scale.max().float() for matrix in matrices]
    parts = [matrix.unscaled() * scale.to(scale_dtype) for matrix, scale in zip(matrices, scales, strict=True)]
    return Arithmetic(inverts_scale=True).with_scale(torch.cat(parts).to(product_dtype).float(), max(scales, key=float))


def _int4_in_fp8(matrices: Matrices) -> Tensor:
    """CUTLASS looks each int4 up in a table of fp8 values, which it makes from a group's scale, itself in fp8."""
    parts = []
    for matrix in matrices:
        scales = matrix.by_row(matrix.scale)
        row_scales = (scales.abs().amax(dim=1, keepdim=True) / FP8_MAX).clamp(min=MIN_SCALE)
        in_fp8 = nearest_fp8(nearest_fp8(scales / row_scales) / INT4_MAGNITUDE)
        products = (matrix.unscaled() * matrix.by_column(in_fp8)).clamp(-FP8_MAX, FP8_MAX)
        parts.append(nearest_fp8(products) * row_scales * INT4_MAGNITUDE)
    return torch.cat(parts)


def _in_blocks(arithmetic: Arithmetic, weight: Tensor) -> Tensor:
    blocks = WEIGHT_FORMATS["fp8-block"]
    return arithmetic.round_trip(weight, blocks.spread(blocks.block_peaks(weight), weight.shape))


def _in_rows(quant_format: ActivationFormat, arithmetic: Arithmetic, weight: Tensor) -> Tensor:
    return arithmetic.round_trip(weight, weight.abs().amax(dim=1, keepdim=True), quant_format)


AT_LOAD: dict[str, dict[str, Quantizer]] = {
    "fp8": {
        "a scale for each tensor": lambda arithmetic, weight: arithmetic.round_trip(weight, weight.abs().max()),
        "a scale for each row": partial(_in_rows, FP8),
        "a scale for each block": _in_blocks,
        "power-of-two scales": lambda _, weight: fp8_with_power_of_two_scales(weight),
        "a scale for each block, and then again with powers of two": lambda arithmetic, weight: (
            fp8_with_power_of_two_scales(_in_blocks(arithmetic, weight))
        ),
    },
    "mxfp8": {"power-of-two scales": lambda _, weight: FP8.round_trip(weight, Scaling(group=32, stored="ceil"))},
    "int8": {"a scale for each row": partial(_in_rows, INT8)},
}
