"""A server's live layers, each beside its part of the checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch

from moecheck.agent_client.description import LayerFacts
from moecheck.agent_client.layer import ServedLayer
from moecheck.agent_client.memory import bytes_for_experts, bytes_for_trace, oracles_place, reporting_full_gpu
from moecheck.agent_client.transport import Ranks
from moecheck.architectures import MoeSpec
from moecheck.auditor.report import short_ranges
from moecheck.auditor.stored import CheckpointLayer
from moecheck.errors import AgentError, NoVerdict, Unsupported, UsageError
from moecheck.formats.experts import StoredExperts

StoredModel = tuple[Sequence[StoredExperts], MoeSpec]


class LiveModel:
    def __init__(
        self,
        ranks: Ranks,
        facts: Mapping[int, LayerFacts],
        model: StoredModel,
        numbers: Sequence[int],
        traced_rows: int = 0,
        drafter: StoredModel | None = None,
    ) -> None:
        """`facts` are by the checkpoint's numbers. `numbers`: only these layers; empty: all, with the drafter's."""
        self._ranks, self._facts = ranks, facts
        layers, spec = model
        drafters_layers, drafters_spec = drafter or ((), spec)
        descriptions = [rank.description for rank in ranks.all]
        drafted = [number for number, layer in facts.items() if layer.is_drafter]
        if len(drafters_layers) < len(drafted):
            raise Unsupported("the drafter's experts are not found in its checkpoint")
        stored = {experts.number: experts for experts in layers} | dict(zip(drafted, drafters_layers, strict=False))
        if unknown := sorted(set(numbers) - set(stored)):
            raise UsageError(f"Layer {unknown[0]} has no routed experts. These have: {short_ranges(stored)}.")
        depth = layers[0].config.get("num_hidden_layers") or max(stored) + 1  # the layers after it only draft tokens
        wanted = numbers or [number for number in stored if number < depth] + drafted
        if missing := [number for number in wanted if number not in facts]:
            raise AgentError(f"it finds no experts in layer {short_ranges(missing)}, where the checkpoint has them")
        reserved = bytes_for_trace(traced_rows, layers[0].config.get("hidden_size") or 0)
        self._device, free_bytes = oracles_place([each.gpu for each in descriptions if each.gpu], reserved)
        dtype = getattr(torch, descriptions[0].dtype)
        specs = dict.fromkeys(wanted, spec) | dict.fromkeys(drafted, drafters_spec)
        sources = {number: CheckpointLayer(stored[number], specs[number], dtype, self._device) for number in wanted}
        self.layers = {
            number: ServedLayer(ranks, facts[number], number, source, bytes_for_experts(source, free_bytes))
            for number, source in sources.items()
        }

    def try_out(self) -> None:
        """One layer of each kind."""
        kinds = {self._facts[number].kind: number for number in self.layers}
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
            with reporting_full_gpu():
                yield list(layers.values())
        finally:
            if self._device.type != "cpu":
                torch.accelerator.empty_cache()

    def physical_ids(self) -> list[list[list[int]]]:
        """Of each layer whose load is balanced."""
        with self._ranks.paused():
            placements = [layer.read_placement() for layer in self.layers.values()]
        return [placement.physical_ids for placement in placements if placement.physical_ids]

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
