"""A checkpoint that has no files: each tensor is drawn from its name when it is read, in the configured format."""

import math
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moecheck.errors import UsageError
from moecheck.formats.activations import ACTIVATION_FORMATS, FP8_MAX, MIN_SCALE, nearest_fp8
from moecheck.formats.checkpoint import StoredCheckpoint
from moecheck.formats.matrix import Family, Scheme, StoredMatrix
from moecheck.formats.weights import WEIGHT_FORMATS
from moecheck.formats.writing import Parts, Rounded, parts_of

# A few of the routed experts' output channels are this much larger than the rest, as in trained models.
OUTLIERS, OUTLIER_FACTOR = 3, 100
DOWN = re.compile(r"\.(down_proj|w2|output_linear)(\.weight)?$")
BIAS_STD = 0.05
MAX_DEVIATIONS = 8  # no weight lies farther out
INPUT_PEAKS = {"first": 6.0, "down": 16.0}  # what calibration would find on the audit's seeded rows
# The oracle clips only the routed experts' inputs, so a dense matrix's must fit. A float format loses nothing by it.
DENSE_HEADROOM = 4
LEAST_FP8 = 2**-9
MAX_ZERO_POINT = 2
SHARD_VALUES = 2**28


@dataclass(frozen=True)
class Layout:
    shapes: Mapping[str, tuple[int, ...]]  # by key, unquantized. A stack of experts' matrices is [E, out, in]
    of_experts: Collection[str]  # the keys of the routed experts' matrices
    dense: Collection[str] = ()  # of other matrices that a quantizer takes
    is_transposed: bool = False  # unquantized stacks are stored [E, in, out]
    stds: Mapping[str, float] = field(default_factory=dict)  # of tensors that no row is multiplied with as a matrix
    tables: Mapping[str, int] = field(default_factory=dict)  # of token ids to experts, with the number of those
    after_experts: Collection[str] = ()  # matrices that take the routed experts' output, with its outliers


class SeededCheckpoint(StoredCheckpoint):
    def __init__(
        self, name: str, family: Family | None, layout: Layout, dtype: torch.dtype, device: torch.device
    ) -> None:
        """All is drawn and rounded on `device`, so that every read gives the same bits."""
        self.name, self.family = name, family
        self.keys = {key: {"weight": key} for key in layout.shapes}
        self._layout, self._dtype, self._device = layout, dtype, device

    def is_quantized(self, key: str) -> bool:
        return (key in self._layout.of_experts or key in self._layout.dense) and self.scheme(key) is not None

    def stored_shape(self, key: str) -> list[int]:
        return list(self._layout.shapes[key])

    def tensor(self, key: str) -> Tensor:
        return self.matrix(key).decoded() if self.is_quantized(key) else self._drawn(key).cpu()

    def matrix(
        self, key: str, expert: int | None = None, is_transposed: bool = False, device: torch.device | None = None
    ) -> StoredMatrix:
        parts = {name: part.to(device or "cpu") for name, part in self._parts(key, expert).items()}
        if self.family and self.is_quantized(key) and (scheme := self.scheme(key)):
            return self.family.matrix(scheme, parts)
        return StoredMatrix.plain(parts["weight"])

    def shard_tensors(self, is_wanted: Callable[[str], object]) -> Iterator[dict[str, Tensor]]:
        shard: dict[str, Tensor] = {}
        values = 0
        for key in filter(is_wanted, self.keys):
            shard |= {name: tensor.contiguous() for name, tensor in self._as_stored(key).items()}
            values += math.prod(self._layout.shapes[key])
            if values >= SHARD_VALUES:
                yield shard
                shard, values = {}, 0
        yield shard

    def _as_stored(self, key: str) -> dict[str, Tensor]:
        if not self._is_stack(key):
            parts = self._parts(key)
            return {key if name == "weight" else key.removesuffix("weight") + name: parts[name] for name in parts}
        each = [self._parts(key, expert) for expert in range(self._layout.shapes[key][0])]
        stacks = {name: torch.stack([parts[name] for parts in each]) for name in each[0]}
        if self.is_quantized(key):
            return {f"{key}_{name}": stack for name, stack in stacks.items()}
        return {key: stacks["weight"].mT if self._layout.is_transposed else stacks["weight"]}

    def _is_stack(self, key: str) -> bool:
        return key in self._layout.of_experts and len(self._layout.shapes[key]) == 3

    def _parts(self, key: str, expert: int | None = None) -> Parts:
        weight, scheme = self._drawn(key, expert), self.scheme(key)
        if not (self.family and scheme and self.is_quantized(key)):
            return {"weight": weight}
        if scheme.name not in WEIGHT_FORMATS:
            raise UsageError(f"Random weights cannot be made in {scheme.name}. Use --layers on a real checkpoint.")
        # One bound for gate and up, since servers give them one global scale.
        bound = MAX_DEVIATIONS / weight.shape[1] ** 0.5 * (OUTLIER_FACTOR if self._has_outliers(key) else 1)
        rounded = _rounded_to(scheme, weight.float(), bound, self._input_peak(key, scheme))
        try:
            return parts_of(self.family, rounded, self._dtype)
        except RuntimeError as error:
            if "unflatten" not in str(error):
                raise
            shape = " x ".join(map(str, weight.shape))
            raise UsageError(f"{key} is {shape}, which {scheme.name} cannot pack. Use multiples of 32.") from error

    def _input_peak(self, key: str, scheme: Scheme) -> float:
        if key in self._layout.after_experts:
            return INPUT_PEAKS["down"] * OUTLIER_FACTOR
        peak = INPUT_PEAKS["down" if DOWN.search(key) else "first"]
        return peak * DENSE_HEADROOM if key in self._layout.dense and scheme.is_float else peak

    def _has_outliers(self, key: str) -> bool:
        return key in self._layout.of_experts and bool(DOWN.search(key))

    def _drawn(self, key: str, expert: int | None = None) -> Tensor:
        shape = self._layout.shapes[key][0 if expert is None else 1 :]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(key.encode(), expert or 0))
        if count := self._layout.tables.get(key):
            order = torch.rand((shape[0], count), generator=generator, dtype=torch.float32, device=self._device)
            return order.topk(shape[1]).indices
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device=self._device)
        if key in self._layout.stds:
            return (self._layout.stds[key] * values).to(self._dtype)
        if "bias" in key:
            return (BIAS_STD * values).to(self._dtype)
        if len(shape) < 2:  # a norm's weight, or a scale
            return (1 + BIAS_STD * values).to(self._dtype)
        if self._has_outliers(key):
            values[:: -(-len(values) // OUTLIERS)] *= OUTLIER_FACTOR
        if key in self._layout.after_experts:  # or those few channels would be all of every output
            values[:, :: -(-shape[1] // OUTLIERS)] /= OUTLIER_FACTOR
        return (values / shape[-1] ** 0.5).to(self._dtype)


def _rounded_to(scheme: Scheme, weight: Tensor, bound: float, input_peak: float) -> Rounded:
    """To the nearest value, with each block's scale from its largest weight."""
    rows = len(weight) if scheme.per_tensor else scheme.block_rows
    blocks = replace(WEIGHT_FORMATS[scheme.name], block_rows=rows, block_columns=scheme.group)
    numbers, inputs = ACTIVATION_FORMATS[scheme.name.removesuffix("-block")], scheme.inputs
    scale, global_scale = (blocks.block_peaks(weight) / numbers.largest).clamp(min=MIN_SCALE), 1.0
    if scheme.name == "nvfp4":
        global_scale = FP8_MAX * numbers.largest / bound
        scale, weight = nearest_fp8(scale * global_scale).clamp(min=LEAST_FP8), weight * global_scale
    if scheme.name.startswith("mx") or (inputs and inputs.scaling and inputs.scaling.stored == "ceil"):
        scale = scale.log2().ceil().exp2()
    values, zero_point = weight / blocks.spread(scale, weight.shape), torch.zeros_like(scale)
    if not scheme.symmetric:
        places = torch.arange(scale.numel(), device=scale.device).view_as(scale)
        zero_point = (places % (2 * MAX_ZERO_POINT + 1) - MAX_ZERO_POINT).float()
        values += blocks.spread(zero_point, weight.shape)
    values = numbers.nearest(values.clamp(-numbers.largest, numbers.largest))
    input_scale = scale.new_tensor(input_peak / inputs.largest) if inputs and inputs.is_static else None
    return Rounded(scheme, values, scale, zero_point, scale.new_tensor(global_scale), input_scale)
