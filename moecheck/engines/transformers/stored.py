"""A checkpoint's safetensors files, in which the parts of a quantized matrix count as one tensor."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from moecheck.engines.transformers.compressed import PARTS, WAY_OUT, StoredMatrix
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError, describe


class StoredTensors:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._shard_of = self._read_index()
        if source.compression and any(key.endswith(".weight_g_idx") for key in self._shard_of):
            raise UsageError(f"{source.name} has reordered groups (weight_g_idx), which are unsupported. {WAY_OUT}")
        scales = [key for key in self._shard_of if source.compression and key.endswith(".weight_scale")]
        self._parts_of = {
            f"{module}.weight": [key for part in PARTS if (key := f"{module}.{part}") in self._shard_of]
            for module in (key.removesuffix(".weight_scale") for key in scales)
        }
        parts = {key for keys in self._parts_of.values() for key in keys}
        self.keys = [*(key for key in self._shard_of if key not in parts), *self._parts_of]

    def is_quantized(self, key: str) -> bool:
        return key in self._parts_of

    def scheme(self, key: str) -> Any:
        """How the configuration says that this tensor's module is quantized, if at all."""
        compression = self._source.compression
        return compression.scheme(key.removesuffix(".weight")) if compression else None

    def arguments(self, key: str) -> Any:
        """The part of that for its weights."""
        scheme = self.scheme(key)
        return scheme and scheme.weights

    def has_static_inputs(self, key: str) -> bool:
        inputs = self.scheme(key).input_activations if self.is_quantized(key) and self.arguments(key) else None
        # NVFP4's "local" is a static global scale over dynamic groups.
        return inputs is not None and inputs.dynamic is not True

    def read(self, keys: Sequence[str], decode: Callable[[StoredMatrix], Tensor]) -> dict[str, Tensor]:
        raw = self._read_keys([part for key in keys for part in self._parts_of.get(key, [key])])
        return {key: self._decode(key, raw, decode) if self.is_quantized(key) else raw[key] for key in keys}

    def _decode(self, key: str, raw: dict[str, Tensor], decode: Callable[[StoredMatrix], Tensor]) -> Tensor:
        parts = {part.rpartition(".")[2]: raw.pop(part) for part in self._parts_of[key]}
        damaged = f"{key} of {self._source.name} is not stored as its quantization_config says"
        if self.arguments(key) is None:
            raise UsageError(f"{damaged}: no group names it, yet it has scales. Quantize the model again.")
        try:
            return decode(StoredMatrix(self.scheme(key), parts))
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"{damaged} ({describe(error)}). Fetch or quantize the model again.") from error

    def _read_keys(self, keys: list[str]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for shard in {self._shard_of[key] for key in keys}:
            # Opened anew for each read: pages of a mapping that stayed open would add up to the whole file.
            with self._open(shard) as file:
                tensors |= {key: file.get_tensor(key) for key in keys if self._shard_of[key] == shard}
        return tensors

    def _read_index(self) -> dict[str, str]:
        if index := self._source.file("model.safetensors.index.json"):
            return json.loads(index.read_bytes())["weight_map"]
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
