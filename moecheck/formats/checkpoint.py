"""A checkpoint's safetensors files, in which the parts of a quantized matrix count as one tensor."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moecheck.errors import Unsupported, UsageError
from moecheck.formats import mistral
from moecheck.formats.config import read_weight_map
from moecheck.formats.matrix import Family, Scheme, StoredMatrix

WEIGHTS_FILE = "model.safetensors"
STACKED = re.compile(r"((?:gate_up|gate|up|down)_proj)_(.+)")
# What any quantizer calls the parts of a matrix. The KV cache's scales belong to none.
LOOKS_LIKE_A_PART = re.compile(
    r"(weight|input|output|pre_quant|activation)_(global_)?(scale|scales|zero_point|packed|amax)(_\w+)?"
    r"|qweight|qzeros|qscale_\w+|svdquant_\w+|(gate_up|gate|up|down)_proj_\w*(scale|packed|blocks)\w*"
)
NARROW_DTYPES = ("F8_", "I8", "U8")
MAX_MAPPED_BYTES, MAX_OPEN_SHARDS = 2**27, 8
PIECE_VALUES = 2**20


class DamagedMatrix(UsageError):
    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem


class StoredCheckpoint:
    """A key is the name that a tensor has in the unquantized model."""

    def __init__(self, name: str, file: Callable[[str], Path | None], family: Family | None) -> None:
        """`file` finds or fetches one of the model's files. No shard is asked for until it is needed."""
        self.name, self.family, self._file = name, family, file
        self._open_shards: dict[str, Any] = {}
        self._mapped_bytes = 0
        self._places = self._read_index()
        self.keys: dict[str, dict[str, str]] = defaultdict(dict)  # key -> part -> its stored name
        for stored in self._places:
            key, part = self._key_and_part(stored)
            self.keys[key][part] = stored
        self.keys = dict(self.keys)
        self._require_all_read()

    def scheme(self, key: str) -> Scheme | None:
        """What the configuration asks for, whatever is stored."""
        return self.family.scheme(key.removesuffix(".weight")) if self.family else None

    def is_quantized(self, key: str) -> bool:
        parts = self.keys[key]
        if self.family is None:
            return False
        if "weight" not in parts or any(part.startswith("weight_") or part == "scale" for part in parts):
            return True
        return key.endswith(("weight", "_proj")) and self._slice(parts["weight"]).get_dtype().startswith(NARROW_DTYPES)

    def stored_shape(self, key: str) -> list[int]:
        """Of its codes, which may be packed."""
        parts = self.keys[key]
        return self._slice(parts.get("weight") or parts.get("weight_packed") or next(iter(parts.values()))).get_shape()

    def shape(self, key: str) -> tuple[int, ...]:
        """As it is when decoded."""
        return self.matrix(key).shape if self.is_quantized(key) else tuple(self.stored_shape(key))

    def tensor(self, key: str) -> Tensor:
        """In fp32 if it is quantized, and else as it is."""
        return self.matrix(key).decoded() if self.is_quantized(key) else self._read(self.keys[key]["weight"])

    def pieces(self, key: str) -> Iterator[Tensor]:
        """An unquantized tensor, some rows at a time: an embedding can take gigabytes."""
        stored, shape = self.keys[key]["weight"], self.stored_shape(key)
        if math.prod(shape) <= PIECE_VALUES or shape[0] == 1:
            yield self._read(stored)
            return
        rows = max(1, PIECE_VALUES // math.prod(shape[1:]))
        for start in range(0, shape[0], rows):
            yield self._read(stored, slice(start, min(start + rows, shape[0])))

    def matrix(
        self, key: str, expert: int | None = None, is_transposed: bool = False, device: torch.device | None = None
    ) -> StoredMatrix:
        """`expert` picks one matrix of a stack. `is_transposed`: it is stored [in, out]."""
        parts = {part: self._read(stored, expert).to(device) for part, stored in self.keys[key].items()}
        if is_transposed:
            parts = {part: tensor.T if tensor.ndim == 2 else tensor for part, tensor in parts.items()}
        if not self.is_quantized(key):
            if parts["weight"].ndim != 2:
                shape = list(parts["weight"].shape)
                raise DamagedMatrix(f"{key} of {self.name} is no matrix: {shape}. Save it again.", f"it is {shape}")
            return StoredMatrix.plain(parts["weight"])
        if self.family is None or (scheme := self.scheme(key)) is None:
            raise UsageError(
                f"{key} of {self.name} is quantized, and its quantization_config leaves it out, so no engine would "
                "read its scales. Correct that configuration, or quantize the model again."
            )
        try:
            return self.family.matrix(scheme, parts)
        except KeyError as error:
            raise self._damaged(key, f"it has no {error.args[0]}") from error
        except (IndexError, RuntimeError, ValueError) as error:
            raise self._damaged(key, str(error)) from error

    def shard_tensors(self, is_wanted: Callable[[str], object]) -> Iterator[dict[str, Tensor]]:
        """As they are stored, a file at a time. Only the shards that hold a wanted tensor are fetched."""
        names = defaultdict(list)
        for shard, name in self._places.values():
            if is_wanted(name):
                names[shard].append(name)
        for shard, wanted in names.items():
            yield {name: self._open(shard).get_tensor(name) for name in wanted}
            self._open_shards.clear()

    def _damaged(self, key: str, problem: str) -> DamagedMatrix:
        message = f"{key} of {self.name} is not stored as its quantization_config says: {problem}."
        return DamagedMatrix(f"{message} Quantize or save the model again.", problem)

    def _key_and_part(self, stored: str) -> tuple[str, str]:
        module, _, leaf = stored.rpartition(".")
        if leaf == "scale" and f"{module}.weight" not in self._places:  # a parameter, as Gemma 4's router has
            return stored, "weight"
        if self.family and leaf in self.family.parts:
            return f"{module}.weight", leaf
        if self.family and (match := STACKED.fullmatch(leaf)) and match[2] in self.family.stacked_parts:
            return f"{module}.{match[1]}", self.family.stacked_parts[match[2]]
        return stored, "weight"

    def _require_all_read(self) -> None:
        """A matrix that is loaded without one of its scales is wrong in the oracle too, and would pass."""
        for key in self.keys:
            module, _, leaf = key.rpartition(".")
            is_beside_expert = leaf in ("scale", "scales") and ".experts." in key and f"{module}.weight" in self.keys
            if not (is_beside_expert or LOOKS_LIKE_A_PART.fullmatch(leaf)):
                continue
            if self.family is None:
                raise UsageError(
                    f"{self.name} states no quantization, so nothing would read its scales, such as {key}. "
                    "Put back its quantization_config, in config.json, or its hf_quant_config.json."
                )
            raise UsageError(
                f"{self.name} stores tensors under names that no loader knows for its quantization, such as {key}, "
                "so nothing would read them. Save it with one quantized matrix for each expert and projection."
            )

    def _read(self, stored: str, index: int | slice | None = None) -> Tensor:
        part = self._slice(stored)
        shape = part.get_shape()
        is_shared = index is None or not shape or shape[0] == 1 or stored.endswith("weight_shape")
        shard, name = self._places[stored]
        tensor = self._open(shard).get_tensor(name) if is_shared else part[index]
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > MAX_MAPPED_BYTES:  # the pages of files that stayed mapped would add up to all of them
            self._open_shards.clear()
            self._mapped_bytes = 0
        return tensor

    def _slice(self, stored: str) -> Any:
        shard, name = self._places[stored]
        try:
            return self._open(shard).get_slice(name)
        except SafetensorError as error:
            raise UsageError(f"{shard} of {self.name} lacks {name}, despite its index. Save it again.") from error

    def _read_index(self) -> dict[str, tuple[str, str]]:
        """By each tensor's usual name, its shard and its name there."""
        for weights, rename in ((WEIGHTS_FILE, str), (mistral.WEIGHTS_FILE, mistral.usual_name)):
            if index := self._file(f"{weights}.index.json"):
                return {rename(name): (shard, name) for name, shard in read_weight_map(self.name, index).items()}
            if self._file(weights):
                return {rename(name): (weights, name) for name in self._open(weights).offset_keys()}
        raise Unsupported(f"{self.name} has no {WEIGHTS_FILE}. moecheck reads safetensors weights only.")

    def _open(self, shard: str) -> Any:
        if shard not in self._open_shards:
            if (path := self._file(shard)) is None:
                raise UsageError(f"{self.name} has no {shard}, which its index names. Fetch it again.")
            if len(self._open_shards) == MAX_OPEN_SHARDS:
                self._open_shards.clear()
            try:
                self._open_shards[shard] = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise UsageError(f"{shard} of {self.name} is damaged ({error}). Fetch it again.") from error
        return self._open_shards[shard]
