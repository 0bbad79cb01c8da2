"""Reading one layer's experts from a checkpoint, and nothing else of it."""

import json
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from moecheck.engines.local.layers import MoeLayer
from moecheck.engines.local.source import ModelSource
from moecheck.errors import UsageError


class Checkpoint:
    """Stored names and layouts differ by architecture; transformers' conversion tables say how."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._shard_of = self._read_index()
        conversions = get_model_conversion_mapping(source.skeleton)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converter_of = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        self._parts_of: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        state, prefix = source.skeleton.state_dict(), source.skeleton.base_model_prefix
        for key in sorted(self._shard_of, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            self._parts_of[name].append((key, pattern))

    def read(self, layer: MoeLayer) -> dict[str, Tensor]:
        """The layer's expert tensors, named and shaped as its module has them, in the stored dtype."""
        tensors: dict[str, Tensor] = {}
        for name in layer.experts.state_dict():
            if parts := self._parts_of.get(f"{layer.path}.{name}"):
                tensors |= self._assemble(f"{layer.path}.{name}", parts)
        tensors = {name.removeprefix(f"{layer.path}."): tensor for name, tensor in tensors.items()}
        for name, expected in layer.experts.state_dict().items():
            if name not in tensors or tensors[name].shape != expected.shape:
                raise UsageError(f"{self._source.name} lacks all or part of {layer.path}.{name}. Fetch it again.")
        return {name: tensors[name] for name in layer.experts.state_dict()}

    def _assemble(self, name: str, parts: list[tuple[str, str | None]]) -> dict[str, Tensor]:
        stored = self._read_keys([key for key, _ in parts])
        key, pattern = parts[0]
        if pattern is None:
            return {name: stored[key]}
        converter = deepcopy(self._converter_of[pattern])
        for key, pattern in parts:
            converter.add_tensor(name, key, pattern, stored.pop(key))
        converted = converter.convert(name, model=self._source.skeleton, config=self._source.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}

    def _read_keys(self, keys: list[str]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for shard in {self._shard_of[key] for key in keys}:
            # Opened anew for each read: pages of a mapping that stayed open would add up to the whole file.
            with self._open(shard) as file:
                tensors |= {key: file.get_tensor(key) for key in keys if self._shard_of[key] == shard}
        return tensors

    def _read_index(self) -> dict[str, str]:
        if index := self._source.file("model.safetensors.index.json"):
            return json.loads(Path(index).read_bytes())["weight_map"]
        with self._open("model.safetensors") as file:
            return dict.fromkeys(file.keys(), "model.safetensors")

    def _open(self, shard: str) -> Any:
        path = self._source.file(shard)
        if path is None:
            raise UsageError(f"{self._source.name} has no {shard}. moecheck reads safetensors weights only.")
        try:
            return safe_open(path, framework="pt")
        except SafetensorError as error:
            raise UsageError(f"{shard} of {self._source.name} is damaged ({error}). Fetch it again.") from error
