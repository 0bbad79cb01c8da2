"""A quantized matrix as each family stores it: the way back of `Family.matrix`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.formats.awq import SHIFTS, Awq
from moecheck.formats.compressed import CompressedTensors
from moecheck.formats.deepseek_v4 import DeepseekV4
from moecheck.formats.fp8 import Fp8
from moecheck.formats.gptq import Gptq
from moecheck.formats.matrix import E2M1, E8M0_BIAS, Family, Scheme
from moecheck.formats.modelopt import ModelOpt
from moecheck.formats.mxfp4 import Mxfp4
from moecheck.formats.mxfp8 import Mxfp8
from moecheck.formats.quark import Quark

FP8 = torch.float8_e4m3fn
Parts = dict[str, Tensor]


@dataclass(frozen=True)
class Rounded:
    """All in fp32. A weight is (value - zero point) * scale / global scale."""

    scheme: Scheme
    values: Tensor  # [out, in], each one that the format holds
    scale: Tensor  # [blocks of rows, groups]
    zero_point: Tensor  # as `scale`
    global_scale: Tensor  # a scalar
    input_scale: Tensor | None  # a scalar, if it is static


def parts_of(family: Family, matrix: Rounded, dtype: torch.dtype) -> Parts:
    """`dtype` is the model's."""
    match family:
        case CompressedTensors():
            return _compressed_tensors(matrix, dtype, family.has_group_index)
        case Gptq():
            return _gptq(matrix, family.zero_offset)
        case DeepseekV4():
            return _deepseek_v4(matrix, family.has_fp4_experts)
        case Quark():
            return _quark(matrix, dtype)
    return {Awq: _awq, Fp8: _fp8, ModelOpt: _modelopt, Mxfp4: _mxfp4, Mxfp8: _mxfp8}[type(family)](matrix)


def _fp8(matrix: Rounded) -> Parts:
    scale = {"weight_scale_inv": matrix.scale} if matrix.scheme.group else {"weight_scale": matrix.scale.reshape(())}
    return {"weight": matrix.values.to(FP8), **scale, **_input_scale(matrix)}


def _deepseek_v4(matrix: Rounded, has_fp4_experts: bool) -> Parts:
    if matrix.scheme.name == "nvfp4":
        return _modelopt(matrix)
    scale = _exponents(matrix.scale).view(torch.float8_e8m0fnu) if has_fp4_experts else matrix.scale
    if matrix.scheme.name == "mxfp4":
        return {"weight": _fp4_pairs(matrix.values).view(torch.int8), "scale": scale}
    return {"weight": _bytes(matrix), "scale": scale}


def _mxfp8(matrix: Rounded) -> Parts:
    return {"weight": _bytes(matrix), "weight_scale_inv": _exponents(matrix.scale)}


def _mx(matrix: Rounded) -> Parts:
    """As ModelOpt, Quark and compressed-tensors store MXFP8, and Quark MXFP4."""
    weight = _fp4_pairs(matrix.values) if matrix.scheme.bits == 4 else _bytes(matrix)
    return {"weight": weight, "weight_scale": _exponents(matrix.scale)}


def _quark(matrix: Rounded, dtype: torch.dtype) -> Parts:
    inputs = {name: scale.to(dtype) for name, scale in _input_scale(matrix).items()}
    if matrix.scheme.name.startswith("mx"):
        return _mx(matrix) | inputs
    scale = matrix.scale if matrix.scheme.group else matrix.scale.squeeze().to(dtype)
    return {"weight": _bytes(matrix), "weight_scale": scale, **inputs}


def _modelopt(matrix: Rounded) -> Parts:
    if matrix.scheme.name == "mxfp8":
        return _mx(matrix)
    if matrix.scheme.name == "nvfp4":
        scales = {"weight_scale": matrix.scale.to(FP8), "weight_scale_2": 1 / matrix.global_scale}
        return {"weight": _fp4_pairs(matrix.values), **scales, **_input_scale(matrix)}
    scale = matrix.scale[:, None, :, None] if matrix.scheme.group else matrix.scale.squeeze()
    return {"weight": _bytes(matrix), "weight_scale": scale, **_input_scale(matrix)}


def _mxfp4(matrix: Rounded) -> Parts:
    return {"blocks": _fp4_pairs(matrix.values).unflatten(1, (-1, 16)), "scales": _exponents(matrix.scale)}


def _compressed_tensors(matrix: Rounded, dtype: torch.dtype, has_group_index: bool) -> Parts:
    scheme, values = matrix.scheme, matrix.values
    if scheme.name == "mxfp8":
        return _mx(matrix)
    if scheme.name == "mxfp4":
        return {"weight_packed": _fp4_pairs(values), "weight_scale": _exponents(matrix.scale)}
    if scheme.name == "nvfp4":
        parts = {"weight_packed": _fp4_pairs(values), "weight_scale": matrix.scale.to(FP8)}
        if matrix.input_scale is not None:
            parts["input_global_scale"] = 1 / matrix.input_scale.reshape(1)
        return parts | {"weight_global_scale": matrix.global_scale.reshape(1)}
    parts = {"weight_scale": (matrix.scale[0] if scheme.per_tensor else matrix.scale).to(dtype)}
    parts |= {name: scale.reshape(1).to(dtype) for name, scale in _input_scale(matrix).items()}
    is_packed = not scheme.is_float and (scheme.bits == 4 or scheme.inputs is None)
    if is_packed:
        parts |= {"weight_packed": _words(values, scheme.bits), "weight_shape": torch.tensor(values.shape)}
    else:
        parts["weight"] = _bytes(matrix)
    if not scheme.symmetric:
        zero_point = matrix.zero_point
        parts["weight_zero_point"] = _words(zero_point.T, scheme.bits).T if is_packed else zero_point.to(torch.int8)
    if has_group_index:
        parts["weight_g_idx"] = _group_index(matrix)
    return parts


def _gptq(matrix: Rounded, zero_offset: int) -> Parts:
    bits = matrix.scheme.bits
    return {
        "qweight": _words(matrix.values, bits).T,
        "qzeros": _words(matrix.zero_point.T - zero_offset, bits),
        "scales": matrix.scale.T.half(),
        "g_idx": _group_index(matrix),
    }


def _awq(matrix: Rounded) -> Parts:
    def along_outputs(values: Tensor) -> Tensor:
        return _words(values.T.unflatten(1, (-1, 8))[:, :, SHIFTS.argsort()].flatten(1), 4)

    zeros = along_outputs(matrix.zero_point)
    return {"qweight": along_outputs(matrix.values), "qzeros": zeros, "scales": matrix.scale.T.half()}


def _input_scale(matrix: Rounded) -> Parts:
    return {} if matrix.input_scale is None else {"input_scale": matrix.input_scale}


def _bytes(matrix: Rounded) -> Tensor:
    return matrix.values.to(FP8 if matrix.scheme.is_float else torch.int8)


def _words(values: Tensor, bits: int) -> Tensor:
    """[n, values] -> [n, words] of int32, the lowest bits first, each plus half of its range."""
    stored = (F.pad(values, (0, -values.shape[1] % (32 // bits))) + 2 ** (bits - 1)).to(torch.uint8)
    stored = stored if bits == 8 else _two_to_a_byte(stored)
    return stored.flatten().view(torch.int32).view(len(values), -1)


def _fp4_pairs(values: Tensor) -> Tensor:
    magnitudes = torch.bucketize(values.abs().contiguous(), E2M1.to(values.device), out_int32=True)
    return _two_to_a_byte(magnitudes.to(torch.uint8) | (values < 0).to(torch.uint8) << 3)


def _two_to_a_byte(codes: Tensor) -> Tensor:
    low, high = codes.unflatten(1, (-1, 2)).unbind(2)
    return low | high << 4


def _exponents(scale: Tensor) -> Tensor:
    return (scale.log2().round() + E8M0_BIAS).to(torch.uint8)


def _group_index(matrix: Rounded) -> Tensor:
    columns = matrix.values.shape[1]
    return torch.arange(columns, dtype=torch.int32, device=matrix.values.device) // (matrix.scheme.group or columns)
