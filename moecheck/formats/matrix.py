"""One matrix of a checkpoint, in one form whatever its family, and decoded a few rows at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.formats.activations import FP8_MAX, Scaling

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E8M0_BIAS = 127
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)

Values = Callable[[Tensor], Tensor]  # the numbers of n rows -> their values before any scale, [n, in], in fp32


@dataclass(frozen=True)
class Inputs:
    """How the rows that go into a matrix are quantized."""

    name: str
    scaling: Scaling | None  # None: in a way that is not simulated

    @property
    def is_static(self) -> bool:
        return self.scaling is not None and self.scaling.is_static

    @property
    def largest(self) -> float:
        """The input that a static scale of 1 maps to the format's largest value."""
        return {"fp8": FP8_MAX, "nvfp4": 6 * FP8_MAX, "int4": 7}.get(self.name, 127)


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint's configuration says that a matrix is quantized."""

    name: str
    group: int | None = None  # columns that share a scale. None: all
    block_rows: int = 1
    symmetric: bool = True
    inputs: Inputs | None = None
    per_tensor: bool = field(default=False, compare=False)  # a reader goes by the scales that it finds

    @property
    def is_float(self) -> bool:
        return "fp" in self.name

    @property
    def bits(self) -> int:
        return 4 if self.name.endswith("4") else 8


MXFP8 = Scheme("mxfp8", 32, inputs=Inputs("mxfp8", Scaling(group=32, stored="ceil")))


@dataclass(frozen=True)
class StoredMatrix:
    """[out, in]. A weight is (value - zero point) * scale / global scale."""

    scheme: Scheme | None  # None: it is not quantized
    codes: Tensor  # as they are stored
    values: Values
    rows: Tensor  # which of the stored rows are this matrix: gate and up may be stored as one
    columns: int
    scale: Tensor = field(default_factory=lambda: torch.ones(1, 1))  # [blocks of rows, groups], fp32
    global_scale: Tensor | None = None  # a scalar
    zero_point: Tensor | None = None  # as `scale`
    group_of_column: Tensor | None = None  # where a group's columns are not neighbours
    input_peak: Tensor | None = None  # a scalar: the largest input that a static scale can hold

    def __post_init__(self) -> None:
        if self.zero_point is not None and self.zero_point.shape != self.scale.shape:
            raise ValueError(f"its zero points are {list(self.zero_point.shape)}, its scales {list(self.scale.shape)}")
        if self.group_of_column is not None and self.group_of_column.shape != (self.columns,):
            raise ValueError("its groups do not fit its columns")

    @staticmethod
    def plain(weight: Tensor) -> "StoredMatrix":
        every_row = torch.arange(len(weight), device=weight.device)
        return StoredMatrix(None, weight, lambda rows: weight[rows].float(), every_row, weight.shape[1])

    def __getitem__(self, rows: slice) -> "StoredMatrix":
        return replace(self, rows=self.rows[rows])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.columns

    def decoded(self) -> Tensor:
        if self.scheme is None:
            return self.values(self.rows)
        scale = self.by_row(self.scale)
        return self.unscaled() * self.by_column(scale if self.global_scale is None else scale / self.global_scale)

    def unscaled(self) -> Tensor:
        values = self.values(self.rows)
        return values if self.zero_point is None else values - self.by_column(self.by_row(self.zero_point))

    def by_row(self, per_block: Tensor) -> Tensor:
        """[blocks of rows, groups] -> [out, groups]"""
        if self.scheme is None or len(per_block) == 1:
            return per_block.expand(len(self.rows), -1)
        return per_block[self.rows // self.scheme.block_rows]

    def by_column(self, per_group: Tensor) -> Tensor:
        """[out, groups] -> what broadcasts to [out, in]"""
        if self.scheme is None or per_group.shape[1] == 1:
            return per_group
        if self.group_of_column is not None:
            return per_group[:, self.group_of_column]
        return per_group.repeat_interleave(self.scheme.group or self.columns, dim=1)[:, : self.columns]


class Family:
    """One way of storing quantized matrices, as a checkpoint's configuration sets it up.

    A constructor raises Unreadable for a variant that it does not read.
    """

    parts: tuple[str, ...] = ()  # what a module has beside, or in the place of, its `weight`
    stacked_parts: Mapping[str, str] = {}  # the same, by what follows the name of a tensor that holds all experts
    is_tuned = False  # the quantizer may have moved weights past their nearest value, as GPTQ does
    is_rotated = False
    has_kv_scales = False  # its writer always stores them

    def scheme(self, module: str) -> Scheme | None:
        """None: the module is not meant to be quantized."""
        raise NotImplementedError

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        """Raises KeyError for a part that is missing, and ValueError for one that does not fit."""
        raise NotImplementedError


class Unreadable(Exception):
    """Its message goes on from 'a quantized checkpoint'."""


def quantized(scheme: Scheme, codes: Tensor, values: Values, shape: tuple[int, int], scale: Tensor) -> StoredMatrix:
    """`scale` is as stored: for the tensor, each row, each group or each block."""
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):  # the MX formats store a scale's exponent alone
        scale = torch.exp2(scale.view(torch.uint8).float() - E8M0_BIAS)
    scale = scale.float() if scale.ndim == 2 else scale.float().reshape(-1, 1)
    rows, columns = shape
    expected = -(-rows // scheme.block_rows), -(-columns // (scheme.group or columns))
    if scale.shape not in (expected, (1, expected[1])):
        raise ValueError(f"its scales are {list(scale.shape)}, and not {list(expected)}")
    return StoredMatrix(scheme, codes, values, torch.arange(rows, device=codes.device), columns, scale)


def unpacked_or_fp4(scheme: Scheme, weight: Tensor, scale: Tensor) -> StoredMatrix:
    """From int8 or fp8 values, or from FP4 ones that lie two to a byte."""
    is_fp4 = scheme.is_float and scheme.bits == 4
    if weight.ndim != 2 or is_fp4 != (weight.dtype == torch.uint8) or (scheme.is_float and weight.dtype == torch.int8):
        raise ValueError(f"{weight.dtype} {list(weight.shape)} is no {scheme.name} matrix")
    if is_fp4:
        shape = len(weight), 2 * weight.shape[1]
        return quantized(scheme, weight, lambda rows: _looked_up(weight[rows], _FP4), shape, scale)
    return quantized(scheme, weight, lambda rows: _widened(weight[rows]), (len(weight), weight.shape[1]), scale)


def unpack_int32(words: Tensor, bits: int) -> Tensor:
    """[n, words] -> [n, values], the lowest bits first. Each is stored plus half of its range."""
    if words.dtype != torch.int32:
        raise ValueError(f"its packed values are {words.dtype}, and not int32")
    stored = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return stored.float() - 128 if bits == 8 else _looked_up(stored, _INT4)


def input_peak(scheme: Scheme, scale: Tensor | None) -> Tensor | None:
    return scheme.inputs.largest * scalar(scale) if scheme.inputs and scale is not None else None


def scalar(stored: Tensor) -> Tensor:
    if stored.numel() != 1:
        raise ValueError(f"a scale for the whole tensor has {stored.numel()} values")
    return stored.float().reshape(())


def _widened(codes: Tensor) -> Tensor:
    """[n, in], to fp32. On a CPU, looking an fp8 value up is four times as fast as torch's own conversion."""
    if codes.dtype not in FP8_DTYPES or not codes.is_cpu:
        return codes.float()
    by_byte = torch.arange(256, dtype=torch.uint8).view(codes.dtype).float()
    return by_byte.expand(len(codes), -1).gather(1, codes.view(torch.uint8).long())


def _looked_up(stored: Tensor, pairs: Tensor) -> Tensor:
    """[n, bytes] -> [n, 2 * bytes]"""
    return F.embedding(stored.int(), pairs.to(stored.device)).flatten(1)


def _pairs(by_code: Tensor) -> Tensor:
    """[16] -> [256, 2]: a byte's low half, and then its high one."""
    return torch.stack([by_code.repeat(16), by_code.repeat_interleave(16)], dim=1)


_FP4, _INT4 = _pairs(torch.cat([E2M1, -E2M1])), _pairs(torch.arange(-8.0, 8.0))
