"""Finding a checkpoint's routed experts by their names: one tensor each, or a layer's in one stack."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from moecheck.formats.checkpoint import DamagedMatrix, StoredCheckpoint
from moecheck.formats.config import EXPERTS, USUAL_STORAGE, ExpertStorage, stated_size
from moecheck.formats.matrix import StoredMatrix

FUSED = "gate_up"
PROJECTIONS = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "down"),
    **dict.fromkeys(("gate_up_proj", "input_linear"), FUSED),
}
ONE_EXPERT = re.compile(rf"(.+)\.experts\.(\d+)\.({'|'.join(PROJECTIONS)})\.weight")
IN_BLOCK = r"(?<=_moe\.)(?=\w+_linear)|(?<=\.moe\.)(?=\w+_proj\.weight)"  # Granite's stacks, and Step's
STACK = re.compile(rf"(.+?)\.(?:experts\.|moe\.(?!\w+_proj\.weight)|{IN_BLOCK})(\w+_proj|\w+_linear)(?:\.weight)?")
OTHER_MEDIA = re.compile(r"(^|[._])(vision|visual|audio|projector)[._]")
DRAFTING_HEAD = re.compile(r"(^|[._])mtp[._]")
NOT_THE_TEXT_MODEL = re.compile(f"{OTHER_MEDIA.pattern}|{DRAFTING_HEAD.pattern}")
LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


@dataclass(eq=False)
class StoredExperts:
    """One layer's. Their matrices are read one at a time."""

    checkpoint: StoredCheckpoint
    config: Mapping[str, Any]
    number: int
    block: str
    storage: ExpertStorage = USUAL_STORAGE
    keys: dict[tuple[int | None, str], str] = field(default_factory=dict)  # by expert (None: a stack) and projection
    _last: tuple[tuple[str, int], StoredMatrix] | None = None

    @cached_property
    def count(self) -> int:
        """As the configuration has it, so that a last expert that is missing is seen."""
        return max(self.stored_count, self.stated_count or 0)

    @property
    def stated_count(self) -> int | None:
        return stated_size(self.config, EXPERTS, self.number)

    @cached_property
    def stored_count(self) -> int:
        stacks = [self._stack_size(key) for (expert, _), key in self.keys.items() if expert is None]
        return max(stacks) if stacks else 1 + max(expert or 0 for expert, _ in self.keys)

    @cached_property
    def projections(self) -> tuple[str, ...]:
        is_gated = any(projection in ("gate", FUSED) for _, projection in self.keys)
        return ("gate", "up", "down") if is_gated else ("up", "down")

    @property
    def stack(self) -> str:
        """What comes before the layer's number, such as model.layers. Gemma 4's block is the layer itself."""
        return LAYER_NUMBER.split(f"{self.block}.")[0]

    @property
    def is_quantized(self) -> bool:
        return any(map(self.checkpoint.is_quantized, self.keys.values()))

    @property
    def has_scheme(self) -> bool:
        """Whether the configuration asks for any of them to be quantized, whatever is stored."""
        return any(map(self.checkpoint.scheme, self.keys.values()))

    def key(self, expert: int, projection: str) -> str:
        stored_as = (projection,) if projection == "down" else (projection, FUSED)
        for place in ((owner, name) for owner in (expert, None) for name in stored_as):
            key = self.keys.get(place)
            if key and (place[0] is not None or expert < self._stack_size(key)):
                return key
        message = f"{self.checkpoint.name} lacks the {projection} matrix of expert {expert} in {self.block}."
        raise DamagedMatrix(f"{message} Fetch or save it again.", "it is missing")

    def read(self, expert: int, projection: str, device: torch.device | None = None) -> StoredMatrix:
        key = self.key(expert, projection)
        if self._last is None or self._last[0] != (key, expert):  # gate and up may be one matrix
            self._last = None
            is_stack = key not in (self.keys.get((expert, projection)), self.keys.get((expert, FUSED)))
            matrix = self.checkpoint.matrix(key, expert if is_stack else None, is_stack and self._is_transposed, device)
            self._last = (key, expert), matrix
        matrix = self._last[1]
        if not self._is_fused(key, expert):
            self._last = None
            return matrix
        return matrix[self._half(projection, len(matrix.rows))]

    def bias(self, expert: int, projection: str) -> Tensor | None:
        key = self.key(expert, projection)
        bias_key = key.removesuffix("weight") + "bias" if key.endswith(".weight") else f"{key}_bias"
        if bias_key not in self.checkpoint.keys:
            return None
        bias = self.checkpoint.tensor(bias_key)
        if bias.ndim == 2 and expert < len(bias):
            bias = bias[expert]
        if bias.ndim != 1:
            message = f"{bias_key} of {self.checkpoint.name} has no bias for expert {expert}. Save it again."
            raise DamagedMatrix(message, f"its bias is {list(bias.shape)}")
        return bias[self._half(projection, len(bias))] if self._is_fused(key, expert) else bias

    def _stack_size(self, key: str) -> int:
        shape = self.checkpoint.stored_shape(key)
        return shape[0] if shape else 0

    def _is_fused(self, key: str, expert: int) -> bool:
        return key in (self.keys.get((expert, FUSED)), self.keys.get((None, FUSED)))

    def _half(self, projection: str, rows: int) -> slice:
        """Gate's or up's, of the rows that hold both."""
        if self.storage.is_interleaved:
            return slice(0 if projection == "gate" else 1, None, 2)
        return slice(0, rows // 2) if projection == "gate" else slice(rows // 2, None)

    @cached_property
    def _is_transposed(self) -> bool:
        """Whether the stacks are [experts, in, out]. Their inputs may be packed, so only their outputs tell."""
        first, down = (self.checkpoint.stored_shape(self.key(0, name)) for name in ("up", "down"))
        hidden_size = self.config.get("hidden_size")
        if len(down) != 3 or down[2] != hidden_size or "blocks" in self.checkpoint.keys[self.key(0, "down")]:
            return False
        return down[1] != hidden_size or first[1] < first[2]


def find_experts(
    checkpoint: StoredCheckpoint, config: Mapping[str, Any], storage: ExpertStorage = USUAL_STORAGE
) -> list[StoredExperts]:
    """Of the text model, by layer. `config` is that model's."""
    return _find(checkpoint, config, storage, lambda block: not NOT_THE_TEXT_MODEL.search(block))


def find_drafting_experts(layers: Sequence[StoredExperts]) -> list[StoredExperts]:
    """Of its MTP layers. DeepSeek's and GLM's go on from the model's depth, and Qwen's have a name of their own."""
    first = layers[0]
    depth = first.config.get("num_hidden_layers") or math.inf
    named = _find(first.checkpoint, first.config, first.storage, lambda block: bool(DRAFTING_HEAD.search(block)))
    return [layer for layer in layers if layer.number >= depth] + named


def _find(
    checkpoint: StoredCheckpoint, config: Mapping[str, Any], storage: ExpertStorage, is_wanted: Callable[[str], bool]
) -> list[StoredExperts]:
    layers: dict[str, StoredExperts] = {}
    for key in checkpoint.keys:
        if (place := place_of(key, storage)) is None:
            continue
        block, expert, projection = place
        if block not in layers:
            if not is_wanted(block) or (number := layer_number(key)) is None:
                continue
            layers[block] = StoredExperts(checkpoint, config, number, block, storage)
        layers[block].keys[expert, projection] = key
    return sorted(layers.values(), key=lambda layer: layer.number)


def place_of(key: str, storage: ExpertStorage) -> tuple[str, int | None, str] | None:
    """The block, the expert (None: it is a stack) and the projection. None: it is no routed expert's matrix."""
    if match := ONE_EXPERT.fullmatch(key):
        return match[1], int(match[2]), PROJECTIONS[match[3]]
    if (match := STACK.fullmatch(key)) and match[2] in PROJECTIONS:
        return match[1], None, PROJECTIONS[match[2]]
    for name, projection in storage.stacks.items():
        if key.endswith(f".{name}"):
            return key.removesuffix(f".{name}"), None, projection
    return None


def layer_number(key: str) -> int | None:
    match = LAYER_NUMBER.search(key)
    return int(match[1]) if match else None
