"""Reading one layer's experts from a checkpoint, and nothing else of it."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from moecheck.engines.transformers.compressed import StoredMatrix
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.source import ModelSource
from moecheck.engines.transformers.stored import StoredTensors
from moecheck.errors import UsageError
from moecheck.formats.packing import FIELDS, Packed, PackedWeights

Decode = Callable[[StoredMatrix], Tensor]


class Checkpoint:
    """Stored names and layouts differ by architecture; transformers' conversion tables say how.

    Its methods take the skeleton's layers, and give whole ones.
    """

    def __init__(self, source: ModelSource) -> None:
        self._source, self.stored = source, StoredTensors(source)
        conversions = get_model_conversion_mapping(source.skeleton)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converter_of = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        self._parts_of: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        state, prefix = source.skeleton.state_dict(), source.skeleton.base_model_prefix
        for key in sorted(self.stored.keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            self._parts_of[name].append((key, pattern))

    def read(self, layer: MoeLayer) -> dict[str, Tensor]:
        """The layer's expert tensors, named and shaped as its module has them. Quantized ones come in fp32."""
        expected = layer.experts.state_dict()
        tensors = self._read(layer, list(expected), StoredMatrix.dequantized)
        for name, tensor in expected.items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise self._lack(layer, name)
        return {name: tensors[name] for name in expected}

    def read_around_experts(self, layer: MoeLayer) -> dict[str, Tensor]:
        """The other tensors of the layer's block: its router's and its shared expert's."""
        block, names = layer.path.rpartition(".")[0], list(layer.around_experts())
        tensors = self._read_under(block, names, StoredMatrix.dequantized)
        if missing := [name for name in names if name not in tensors]:
            raise UsageError(f"{self._source.name} lacks {block}.{missing[0]}. Fetch or save it again.")
        return {name: tensors[name] for name in names}

    def read_all(self, layers: list[MoeLayer]) -> dict[str, Tensor]:
        """Every weight, decompressed. The experts are joined here, a layer at a time, so no second copy is made."""
        dtype = self._source.dtype
        weights: dict[str, Tensor] = {}
        for layer in layers:
            weights |= {f"{layer.path}.{name}": tensor.to(dtype) for name, tensor in self.read(layer).items()}
        others = [key for name, parts in self._parts_of.items() if name not in weights for key, _ in parts]
        return weights | self.stored.read(others, lambda matrix: matrix.dequantized().to(dtype))

    def packed(self, layer: MoeLayer) -> PackedWeights:
        fields = [self._by_row(layer, _field(name)) for name in FIELDS]
        return PackedWeights({name: Packed(*(field[name] for field in fields)) for name in layer.matrix_names})

    def global_scales(self, layer: MoeLayer) -> dict[str, Tensor]:
        """[E, out, 1] by matrix. Empty unless all the layer's matrices are quantized."""
        is_quantized = all(map(self.stored.is_quantized, self.expert_keys(layer)))
        return self._by_row(layer, StoredMatrix.global_scale) if is_quantized else {}

    def input_peaks(self, layer: MoeLayer) -> Tensor | None:
        """[E, 2], if the inputs have static scales. Of gate's and up's, an unusable or else the larger one."""
        if not all(map(self.stored.has_static_inputs, self.expert_keys(layer))):
            return None
        by_row = self._by_row(layer, StoredMatrix.input_peak)
        extremes = (by_row[name].flatten(1).aminmax(dim=1) for name in layer.matrix_names)
        return torch.stack([largest.where(least > 0, least) for least, largest in extremes], dim=1)

    def expert_keys(self, layer: MoeLayer) -> list[str]:
        return [key for name in layer.matrix_names for key, _ in self._parts_of.get(f"{layer.path}.{name}", [])]

    def _by_row(self, layer: MoeLayer, decode: Decode) -> dict[str, Tensor]:
        tensors = self._read(layer, layer.matrix_names, decode)
        return {name: layer.oriented(tensor).contiguous() for name, tensor in tensors.items()}

    def _lack(self, layer: MoeLayer, name: str) -> UsageError:
        known = {f"{layer.path}.{known}" for known in layer.experts.state_dict()}
        unknown = (
            parts
            for target, parts in self._parts_of.items()
            if target.startswith(f"{layer.path}.") and target not in known
        )
        if f"{layer.path}.{name}" not in self._parts_of and (parts := next(unknown, None)):
            return UsageError(
                f"{self._source.name} stores its experts under names that no loader knows, such as {parts[0][0]}. "
                "Save it with one quantized matrix for each expert and projection."
            )
        return UsageError(f"{self._source.name} lacks all or part of {layer.path}.{name}. Fetch it again.")

    def _read(self, layer: MoeLayer, names: list[str], decode: Decode) -> dict[str, Tensor]:
        return self._read_under(layer.path, names, decode)

    def _read_under(self, path: str, names: list[str], decode: Decode) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in names:
            if parts := self._parts_of.get(f"{path}.{name}"):
                tensors |= self._assemble(f"{path}.{name}", parts, decode)
        return {name.removeprefix(f"{path}."): tensor for name, tensor in tensors.items()}

    def _assemble(self, name: str, parts: list[tuple[str, str | None]], decode: Decode) -> dict[str, Tensor]:
        stored = self.stored.read([key for key, _ in parts], decode)
        key, pattern = parts[0]
        if pattern is None:
            return {name: stored[key]}
        converter = deepcopy(self._converter_of[pattern])
        for key, pattern in parts:
            converter.add_tensor(name, key, pattern, stored.pop(key))
        try:
            converted = converter.convert(name, model=self._source.skeleton, config=self._source.config)
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"The parts of {name} in {self._source.name} do not fit. Fetch it again.") from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}


def _field(name: str) -> Decode:
    return lambda matrix: getattr(matrix.packed(), name)
