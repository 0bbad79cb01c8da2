"""The compressed-tensors format, decompressed in fp32 and without transformers' loader."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moecheck.engines.transformers.quant import QUANTIZERS, encode
from moecheck.errors import UsageError, describe
from moecheck.formats.activations import ACTIVATION_FORMATS, FP8_MAX
from moecheck.formats.names import stored_format
from moecheck.formats.packing import Packed

# What is stored of one quantized matrix, after its module's name.
PARTS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_global_scale",
    "weight_zero_point",
    "weight_shape",
    "input_scale",
    "input_global_scale",
)
WAY_OUT = "Give the unquantized model and choose a format with --quant, or check this one on a server with --engine."


class Compression:
    """A checkpoint's `quantization_config`."""

    def __init__(self, model: str, stated: Any) -> None:
        from compressed_tensors.quantization import QuantizationConfig

        method = stated.get("quant_method") if isinstance(stated, Mapping) else None
        if method != "compressed-tensors":
            raise UsageError(f"{model} is quantized with '{method}', and only compressed-tensors is read. {WAY_OUT}")
        try:
            self._config = QuantizationConfig.model_validate(dict(stated))
        except (ValueError, KeyError, TypeError) as error:
            cause = " ".join(describe(error).split())[:300]
            raise UsageError(f"The quantization_config of {model} cannot be used ({cause}). {WAY_OUT}") from error
        self.stated = stated
        self.format = stored_format(self._config.model_dump(mode="json"))
        if reason := self._unsupported_reason():
            raise UsageError(f"{model} is a quantized checkpoint {reason}, which is unsupported. {WAY_OUT}")

    def scheme(self, module: str) -> Any:
        """How the module of this stored name is quantized. None: it is not meant to be."""
        from compressed_tensors.utils.match import match_name

        if any(match_name(module, pattern) for pattern in self._config.ignore or []):
            return None
        groups = list(self._config.config_groups.values())
        named = [group for group in groups if any(match_name(module, target) for target in group.targets)]
        by_class = [group for group in groups if any(target.isidentifier() for target in group.targets)]
        by_class.sort(key=lambda group: "Linear" not in group.targets)
        return next(iter(named + by_class), None)

    def _unsupported_reason(self) -> str | None:
        if self.format.quant not in QUANTIZERS:
            return f"with {self.format.quant} weights"
        if (self.stated.get("sparsity_config") or {}).get("format", "dense") != "dense":
            return "with sparse weights"
        if self.stated.get("transform_config"):
            return "with transformed weights"
        return "that was saved uncompressed" if self._config.format in ("dense", "fakequant") else None


@dataclass(frozen=True)
class StoredMatrix:
    """[out, in], or [experts, out, in] where a checkpoint stores a layer's experts as one."""

    scheme: Any
    parts: Mapping[str, Tensor]

    @property
    def arguments(self) -> Any:
        return self.scheme.weights

    def dequantized(self) -> Tensor:
        values = self._values()
        columns = values.shape[-1]
        width = self.arguments.block_structure[1] if self.arguments.block_structure else self.arguments.group_size

        def spread(per_group: Tensor) -> Tensor:
            return per_group.repeat_interleave(width, -1)[..., :columns] if per_group.shape[-1] > 1 else per_group

        if not self.arguments.symmetric:
            values = values - spread(self._by_row(self._zero_point()))
        return values * spread(self._scale() / self.global_scale())

    def packed(self) -> Packed:
        weight = self._stored
        if weight.dtype == torch.int32 and self.arguments.num_bits == 8:
            weight = encode(self._values(), is_float=False, bits=8)
        scale = self._scale()
        zero_point = torch.zeros_like(scale) if self.arguments.symmetric else self._by_row(self._zero_point())
        return Packed(weight, scale, self.global_scale(), zero_point.to(torch.int8))

    def input_peak(self) -> Tensor:
        """[..., out, 1]: the input that the static scale maps to the format's largest value. NaN if there is none."""
        inputs, missing = self.scheme.input_activations, torch.full((1,), torch.nan)
        if inputs.strategy == "tensor_group":
            largest = FP8_MAX * ACTIVATION_FORMATS["nvfp4"].largest
            return self._by_row(largest / self.parts.get("input_global_scale", missing).float())
        largest = FP8_MAX if inputs.type == "float" else 2 ** (inputs.num_bits - 1) - 1
        return self._by_row(largest * self.parts.get("input_scale", missing).float())

    def global_scale(self) -> Tensor:
        has_one = self.arguments.strategy == "tensor_group"
        return self._by_row(self.parts["weight_global_scale"] if has_one else torch.ones(1))

    @property
    def _stored(self) -> Tensor:
        return self.parts["weight_packed" if "weight_packed" in self.parts else "weight"]

    def _values(self) -> Tensor:
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        stored = self._stored
        if stored.dtype == torch.int32:
            shape = torch.Size(self.parts["weight_shape"].tolist())
            return unpack_from_int32(stored, self.arguments.num_bits, shape).float()
        if stored.dtype == torch.uint8:
            rows = stored.flatten(0, -2)
            values = unpack_fp4_from_uint8(rows, len(rows), 2 * rows.shape[1], torch.float32)
            return values.unflatten(0, stored.shape[:-1])
        return stored.float()

    def _scale(self) -> Tensor:
        scale = self.parts["weight_scale"]
        # The MX formats store a scale's exponent alone.
        return self._by_row(torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale)

    def _zero_point(self) -> Tensor:
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        stored, shape = self.parts["weight_zero_point"], self.parts["weight_scale"].shape
        is_packed = stored.dtype == torch.int32
        return unpack_from_int32(stored, self.arguments.num_bits, shape, packed_dim=0) if is_packed else stored

    def _by_row(self, shared: Tensor) -> Tensor:
        """One value for each tensor, row, group or block -> [..., out, groups]."""
        rows = self._stored.shape[:-1]
        shared = shared.float().reshape(*shared.shape, *[1] * (len(rows) + 1 - shared.ndim))
        if self.arguments.block_structure and shared.shape[-2] > 1:
            shared = shared.repeat_interleave(self.arguments.block_structure[0], -2)[..., : rows[-1], :]
        return shared.expand(*rows, -1)
