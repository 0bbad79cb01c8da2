"""Which tensors a text model has outside its routed experts, and which it lacks."""

import re
from collections.abc import Iterator, Sequence

from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.causes import Cause
from moecheck.formats.checkpoint import StoredCheckpoint
from moecheck.formats.experts import LAYER_NUMBER, NOT_THE_TEXT_MODEL, StoredExperts, layer_number

HEAD = "lm_head.weight"
NOT_A_WEIGHT = re.compile(r"(inv_freq|\.[qkv]_(scale|zero_point))$")


class Inventory:
    """`keys` are by a name that stays the same when the text model lies inside a multimodal one."""

    def __init__(self, checkpoint: StoredCheckpoint, layers: Sequence[StoredExperts]) -> None:
        self.checkpoint, self.layers, config = checkpoint, layers, layers[0].config
        self._depth = config.get("num_layers") or config.get("num_hidden_layers")
        self.is_tied = config.get("tie_word_embeddings", True)
        prefix = LAYER_NUMBER.split(layers[0].block)[0].rpartition(".")[0]
        self.expert_keys = {key for layer in layers for key in layer.keys.values()}
        self.keys = {
            HEAD if key.endswith(HEAD) else key.removeprefix(f"{prefix}."): key
            for key in checkpoint.keys
            if (key.startswith(prefix) or key.endswith(HEAD))
            and not (key in self.expert_keys or ".experts." in key)
            and not (NOT_THE_TEXT_MODEL.search(key) or NOT_A_WEIGHT.search(key))
        }

    def is_drafter(self, layer: int) -> bool:
        return bool(self._depth and layer >= self._depth)

    def gaps(self) -> Iterator[Deviation]:
        """What is seen to be missing with no original, as when a shard was lost before the index was written."""
        stored = {layer_number(name) for name in self.keys}
        for number in range(self._depth or 0):
            if number not in stored:
                yield Deviation(number, "checkpoint", Cause.TENSOR_MISSING, "the whole layer")
        routers = {_pattern(layer.router) for layer in self.layers if layer.router}
        routed = {place(key)[0] for key in self.keys.values() if _pattern(key) in routers}
        with_experts = {layer.number for layer in self.layers}
        for number in routed - with_experts:
            yield Deviation(number, "checkpoint", Cause.EXPERT_MISSING, "it has a router and no experts")
        for number in with_experts - routed if routers else ():
            yield Deviation(number, "checkpoint", Cause.TENSOR_MISSING, "the router")

    def lacks(self, original: "Inventory") -> Iterator[Deviation]:
        """A name that no layer has here may have been changed, if its layer holds a weight under a new name."""
        patterns = {_pattern(name) for name in self.keys}
        renamed = {place(name)[0] for name in self.keys.keys() - original.keys.keys() if name.endswith(".weight")}
        for name in original.keys:
            number, short = place(name)
            is_optional = (name == HEAD and self.is_tied and original.is_tied) or self.is_drafter(number)
            if name not in self.keys and not is_optional and (_pattern(name) in patterns or number not in renamed):
                yield Deviation(number, "checkpoint", Cause.TENSOR_MISSING, short)


def place(key: str) -> tuple[int, str]:
    """A tensor's layer, and its name there."""
    number = layer_number(key)
    if number is None or NOT_THE_TEXT_MODEL.search(key):
        return NO_LAYER, key.removesuffix(".weight")
    return number, key.partition(f".{number}.")[2].removesuffix(".weight")


def _pattern(key: str) -> str:
    return LAYER_NUMBER.sub(".", key, count=1)
