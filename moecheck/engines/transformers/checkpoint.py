"""A checkpoint's tensors under the names, and in the layouts, that transformers' modules have."""

from collections.abc import Callable

import torch
from torch import Tensor

from moecheck.engines.transformers.conversion import Conversion
from moecheck.engines.transformers.layers import MoeLayer, join_gate_up
from moecheck.engines.transformers.quant import encode
from moecheck.engines.transformers.source import ModelSource, unknown_names
from moecheck.errors import UsageError
from moecheck.formats.experts import find_experts, layer_number
from moecheck.formats.matrix import Inputs, Scheme, StoredMatrix
from moecheck.formats.packing import Packed, PackedWeights

ByRow = Callable[[StoredMatrix], Tensor]  # -> [out, ...]


class Checkpoint:
    """Quantizers' layouts and random weights are read by `formats.experts`; all else by transformers' tables.

    The methods take the skeleton's layers, and give whole ones.
    """

    def __init__(self, source: ModelSource) -> None:
        self._source, self.stored, self._state = source, source.stored, source.skeleton.state_dict()
        self._conversion = Conversion(source)
        self._parts_of = self._conversion.parts_of
        is_read_by_formats = source.is_quantized or source.is_seeded
        found = find_experts(self.stored, source.files.config, source.files.storage) if is_read_by_formats else []
        self._experts = {experts.number: experts for experts in found}

    def read(self, layer: MoeLayer) -> dict[str, Tensor]:
        """The layer's expert tensors, named and shaped as its module has them. Quantized ones come in fp32."""
        expected, tensors = layer.experts.state_dict(), {}
        if experts := self._experts.get(layer.number):
            matrices = self._stacked(layer, StoredMatrix.decoded)
            tensors = {name: layer.oriented(matrix).contiguous() for name, matrix in matrices.items()}
            if layer.experts.has_bias and experts.bias(0, "down") is not None:
                tensors |= {f"{name}_bias": bias for name, bias in _stack(layer, experts.bias).items()}
        tensors |= self.read_under(layer.path, [name for name in expected if name not in tensors])
        for name, tensor in expected.items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise self._lack(layer, name)
        return {name: tensors[name] for name in expected}

    def read_around_experts(self, layer: MoeLayer) -> dict[str, Tensor]:
        """The other tensors of the layer's block: its router's and its shared expert's."""
        block, names = layer.path.rpartition(".")[0], list(layer.around_experts())
        tensors = self.read_under(block, names)
        if missing := [name for name in names if name not in tensors]:
            raise UsageError(f"{self._source.name} lacks {block}.{missing[0]}. Fetch or save it again.")
        return {name: tensors[name] for name in names}

    def read_all(self, layers: list[MoeLayer]) -> dict[str, Tensor]:
        """Every weight, decompressed. The experts are joined here, a layer at a time, so no second copy is made."""
        dtype, stored = self._source.dtype, self.stored
        weights: dict[str, Tensor] = {}
        for layer in layers:
            weights |= {f"{layer.path}.{name}": tensor.to(dtype) for name, tensor in self.read(layer).items()}
        for name, parts in self._parts_of.items():
            for key, _ in parts:
                # Any other experts are of a head that drafts tokens, which the model would not take.
                if name not in weights and (name in self._state or ".experts." not in key):
                    weights[key] = stored.tensor(key).to(dtype) if stored.is_quantized(key) else stored.tensor(key)
        return weights

    def schemes(self, layer: MoeLayer) -> dict[str, Scheme | None]:
        """Of the layer's expert matrices, by key. None for one that is not stored quantized."""
        keys = self._experts[layer.number].keys.values() if layer.number in self._experts else ()
        return {key: self.stored.scheme(key) if self.stored.is_quantized(key) else None for key in keys}

    def is_quantized(self, layer: MoeLayer) -> bool:
        return layer.number in self._experts and self._experts[layer.number].is_quantized

    def inputs(self, layer: MoeLayer) -> Inputs | None:
        """How the layer's experts are meant to quantize their inputs."""
        scheme = next(iter(self.schemes(layer).values()), None)
        return scheme.inputs if scheme else None

    def has_reordered_groups(self, key: str) -> bool:
        has_order = any(part.endswith("g_idx") for part in self.stored.keys[key])
        return has_order and self.stored.matrix(key).group_of_column is not None

    def packed(self, layer: MoeLayer) -> PackedWeights:
        fields = [self._stacked(layer, field) for field in (_codes, _scale, _global_scale, _zero_point)]
        return PackedWeights({name: Packed(*(field[name] for field in fields)) for name in layer.matrix_names})

    def global_scales(self, layer: MoeLayer) -> dict[str, Tensor]:
        """[E, out, 1] by matrix. Empty unless the layer is in NVFP4."""
        names = {scheme and scheme.name for scheme in self.schemes(layer).values()}
        return self._stacked(layer, _global_scale) if names == {"nvfp4"} else {}

    def input_peaks(self, layer: MoeLayer) -> Tensor | None:
        """[E, 2], if the inputs have static scales. Of gate's and up's, an unusable or else the larger one."""
        if not ((inputs := self.inputs(layer)) and inputs.is_static):
            return None
        peaks = self._stacked(layer, lambda matrix: _input_peak(matrix).reshape(1))
        extremes = (peaks[name].aminmax(dim=1) for name in layer.matrix_names)
        return torch.stack([largest.where(least > 0, least) for least, largest in extremes], dim=1)

    def dense_inputs(self) -> dict[str, tuple[Inputs, str]]:
        """The modules outside the routed experts that are meant to quantize their inputs, with their weights' keys."""
        found = {}
        for name, ((key, _), *_) in self._parts_of.items():
            if name in self._state and name.endswith(".weight") and len(self.stored.keys[key]) > 1:
                scheme = self.stored.scheme(key)
                if scheme and scheme.inputs:
                    found[name.removesuffix(".weight")] = scheme.inputs, key
        return found

    def input_peak(self, key: str) -> Tensor:
        return _input_peak(self.stored.matrix(key))

    def _stacked(self, layer: MoeLayer, by_row: ByRow) -> dict[str, Tensor]:
        if (experts := self._experts.get(layer.number)) is None:
            raise self._lack(layer, layer.matrix_names[0])
        return _stack(layer, lambda expert, projection: by_row(experts.read(expert, projection)))

    def _lack(self, layer: MoeLayer, name: str) -> UsageError:
        unmapped = (key for target, parts in self._parts_of.items() if target not in self._state for key, _ in parts)
        unknown = [key for key in unmapped if layer_number(key) == layer.number]
        if unknown and f"{layer.path}.{name}" not in self._parts_of and layer.number not in self._experts:
            return unknown_names(self._source.name, unknown[0], f"{layer.path}.{name}")
        return UsageError(f"{self._source.name} lacks all or part of {layer.path}.{name}. Fetch it again.")

    def read_under(self, path: str, names: list[str]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in names:
            if f"{path}.{name}" in self._parts_of:
                tensors |= self._conversion.assemble(f"{path}.{name}")
        return {name.removeprefix(f"{path}."): tensor for name, tensor in tensors.items()}


def _stack(layer: MoeLayer, read: Callable[[int, str], Tensor | None]) -> dict[str, Tensor]:
    """[E, out, ...] by the module's names, from what is given for each expert and projection."""

    def each(projection: str) -> Tensor:
        parts = [read(expert, projection) for expert in range(layer.expert_count)]
        if len({None if part is None else part.shape for part in parts}) > 1:
            raise UsageError(f"In layer {layer.number}, the experts' {projection} tensors differ. Save it again.")
        return torch.stack([part for part in parts if part is not None])

    first = join_gate_up(each("gate"), each("up"), layer.is_concatenated) if layer.experts.has_gate else each("up")
    return dict(zip(layer.matrix_names, (first, each("down")), strict=True))


def _codes(matrix: StoredMatrix) -> Tensor:
    assert matrix.scheme is not None
    return encode(matrix.values(matrix.rows), matrix.scheme.is_float, matrix.scheme.bits)


def _scale(matrix: StoredMatrix) -> Tensor:
    return matrix.by_row(matrix.scale)


def _global_scale(matrix: StoredMatrix) -> Tensor:
    return (torch.ones(()) if matrix.global_scale is None else matrix.global_scale).expand(len(matrix.rows), 1)


def _zero_point(matrix: StoredMatrix) -> Tensor:
    zero_point = torch.zeros_like(matrix.scale) if matrix.zero_point is None else matrix.zero_point
    return matrix.by_row(zero_point).to(torch.int8)


def _input_peak(matrix: StoredMatrix) -> Tensor:
    return torch.tensor(torch.nan) if matrix.input_peak is None else matrix.input_peak
