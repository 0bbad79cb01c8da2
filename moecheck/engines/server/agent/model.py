"""A server's live layers, each beside its part of the checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch

from moecheck.auditor.model import StoredLayer
from moecheck.auditor.report import short_ranges
from moecheck.auditor.stored import CheckpointLayer
from moecheck.engines.server.agent.description import Gpu, LayerFacts
from moecheck.engines.server.agent.layer import ServedLayer
from moecheck.engines.server.agent.ranks import CPU, Ranks
from moecheck.errors import AgentError, NoVerdict, UsageError
from moecheck.formats.experts import StoredExperts

MIN_FREE_BYTES = 3 * 2**30  # for a context, the largest call's rows in fp32, and some experts
SHARE_FOR_EXPERTS = 0.45


class LiveModel:
    def __init__(
        self, ranks: Ranks, facts: Mapping[int, LayerFacts], layers: Sequence[StoredExperts], numbers: Sequence[int]
    ) -> None:
        """`facts` are by the checkpoint's numbers. `numbers`: only these layers; empty: all."""
        self._ranks, self._facts = ranks, facts
        descriptions = [rank.description for rank in ranks.all]
        stored = {experts.number: experts for experts in layers}
        if unknown := sorted(set(numbers) - set(stored)):
            raise UsageError(f"Layer {unknown[0]} has no routed experts. These have: {short_ranges(stored)}.")
        depth = layers[0].config.get("num_hidden_layers") or max(stored) + 1  # the layers after it only draft tokens
        wanted = numbers or [number for number in stored if number < depth]
        if missing := [number for number in wanted if number not in facts]:
            raise AgentError(f"it finds no experts in layer {short_ranges(missing)}, where the checkpoint has them")
        self._device, bytes_held = _oracles_place([each.gpu for each in descriptions if each.gpu])
        dtype = getattr(torch, descriptions[0].dtype)
        self.layers = {
            number: ServedLayer(ranks, facts[number], CheckpointLayer(stored[number], dtype, self._device), bytes_held)
            for number in wanted
        }

    def try_out(self) -> None:
        """One layer of each kind."""
        kinds = {self._facts[number].model_dump_json(exclude={"number"}): number for number in self.layers}
        for number in kinds.values():
            self.layers[number].try_out()

    @contextmanager
    def audited(self, numbers: Sequence[int], forward: Callable[[], None] | None) -> Iterator[list[ServedLayer]]:
        """`forward` makes the server run a text, for real rows."""
        layers = {number: layer for number, layer in self.layers.items() if number in numbers or not numbers}
        for layer in layers.values():
            layer.forget_real_calls()
        if forward:
            self._record(list(layers))
            try:
                forward()
            finally:
                with suppress(NoVerdict):
                    self._record([])
        try:
            yield list(layers.values())
        finally:
            if self._device.type == "cuda":
                torch.cuda.empty_cache()

    def _record(self, numbers: Sequence[int]) -> None:
        wanted = {self._facts[number].number for number in numbers}
        with self._ranks.paused():
            for rank in self._ranks.all:
                own = [layer.number for layer in rank.description.layers if layer.number in wanted]
                self._ranks.ask([rank], "record", layers=own)

    def scale(self, layers: Sequence[ServedLayer], experts: Sequence[int], factor: float) -> None:
        with self._ranks.paused():
            for layer in layers:
                layer.scale(experts, factor)

    def restore(self) -> None:
        with self._ranks.paused():
            self._ranks.ask(self._ranks.all, "restore")


def _oracles_place(gpus: Sequence[Gpu]) -> tuple[torch.device, int]:
    """The server's GPU with the most room, or else the CPU; and how many bytes of experts it may hold there."""
    roomy = sorted((gpu for gpu in gpus if gpu.free_bytes >= MIN_FREE_BYTES), key=lambda gpu: -gpu.free_bytes)
    count = torch.cuda.device_count() if roomy and torch.cuda.is_available() else 0
    indices = {str(torch.cuda.get_device_properties(index).uuid): index for index in range(count)}
    for gpu in roomy:
        if gpu.uuid in indices:
            return torch.device("cuda", indices[gpu.uuid]), int(SHARE_FOR_EXPERTS * gpu.free_bytes)
    return CPU, StoredLayer.bytes_held
