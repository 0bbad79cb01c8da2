"""What the agent saw of a server beyond its kernels' classes: its environment, and the kernels on its devices."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from moecheck.agent_client.description import LayerFacts
from moecheck.auditor.report import short_ranges
from moecheck.causes import Cause
from moecheck.config.target import Target
from moecheck.engines.server.agent.agent import Agent
from moecheck.engines.server.agent.kernels import deciding
from moecheck.engines.server.redaction import Redactor
from moecheck.errors import AgentError, NoVerdict, Unsupported
from moecheck.store.ran import Kernel, Mismatch, Ran, ServerEnvironment

if TYPE_CHECKING:  # it imports torch
    from moecheck.agent_client.transport import Rank

PREFILL_TOKENS = 256


class Sightings:
    def __init__(self, target: Target, agent: Agent, redactor: Redactor) -> None:
        self._target, self._agent, self._redactor = target, agent, redactor
        # By rank, kind of layer, and the size from which a class runs.
        self._device_kernels: dict[tuple[int, str, int], list[str]] = defaultdict(list)
        self._is_profiled, self._problem = False, ""

    def profile(self) -> None:
        """One layer of each kind, at the first size of each of its classes and at a prefill's."""
        if self._is_profiled:
            return
        self._is_profiled = True
        by_kind = {layer.kind: layer for _, layer in self._agent.layers_on_ranks()}
        try:
            with self._agent.ranks.paused():
                for layer in by_kind.values():
                    self._profile_layer(layer)
        except NoVerdict as error:
            self._problem = self._redactor.portable(str(error))

    def added_to(self, ran: Ran) -> Ran:
        missing = self._missing_kernels()
        if not self._agent.is_reached:
            return ran
        ranks = self._agent.ranks.all
        notes = [*ran.notes, *_replicas_note(ranks)]
        if self._problem:
            notes.append(f"The profiler gave no kernels' names: {self._problem}.")
        return ran.model_copy(
            update={
                "server": self._environment(ranks),
                "kernels": list(map(self._with_device_kernels, ran.kernels)),
                "mismatches": [*ran.mismatches, *missing],
                "notes": notes,
            }
        )

    def _profile_layer(self, layer: LayerFacts) -> None:
        import torch

        from moecheck.agent_client.topology import Topology
        from moecheck.agent_client.transport import CPU

        topology = Topology(self._agent.ranks, layer, CPU)
        description, starts = topology.ranks[0].description, [tokens for tokens, _ in layer.kernels]
        for tokens in sorted({*starts, min(PREFILL_TOKENS, description.max_tokens)}):
            rows = torch.randn(tokens, description.hidden_size or 0, generator=torch.Generator().manual_seed(0))
            start = max(first for first in starts if first <= tokens)
            for rank, names in topology.profile(rows.to(getattr(torch, description.dtype))).items():
                own = rank.facts(layer.number) or layer
                self._device_kernels[rank.number, own.kind, start] += map(self._redactor.portable, names)

    def _with_device_kernels(self, kernel: Kernel) -> Kernel:
        kinds = {
            layer.kind
            for number, layer in self._agent.layers_on_ranks()
            if number in kernel.layers and (kernel.from_tokens, kernel.name) in layer.kernels
        }
        seen = self._device_kernels.items()
        names = [
            name for (_, kind, start), own in seen if kind in kinds and start == kernel.from_tokens for name in own
        ]
        return kernel.model_copy(update={"device_kernels": list(dict.fromkeys(names))}) if names else kernel

    def _missing_kernels(self) -> list[Mismatch]:
        if not (required := self._target.server.kernels):
            return []
        try:
            ranks = self._agent.ranks.all
        except (Unsupported, AgentError) as error:
            raise NoVerdict(f"Only the agent can tell whether {required[0]} runs: {error}") from error
        if not deciding([layer for _, layer in self._agent.layers_on_ranks()]):
            raise NoVerdict(f"Cannot tell whether {required[0]} runs, since the agent finds no experts.")
        self.profile()
        missing = []
        for name in required:
            lacking = [(rank, layer) for rank in ranks for layer in self._layers_without(name, rank)]
            if lacking and self._problem:
                raise NoVerdict(f"Cannot tell whether {name} runs, since the profiler failed: {self._problem}.")
            if lacking:
                missing.append(Mismatch(message=self._lack(name, lacking), cause=Cause.KERNEL_DID_NOT_RUN))
        return missing

    def _layers_without(self, required: str, rank: "Rank") -> Iterable[LayerFacts]:
        for layer in deciding(rank.description.layers):
            names = [name for _, name in layer.kernels]
            for start, _ in layer.kernels:
                names += self._device_kernels.get((rank.number, layer.kind, start), [])
            if not any(required.lower() in name.lower() for name in names):
                yield layer

    def _lack(self, required: str, lacking: Sequence[tuple["Rank", LayerFacts]]) -> str:
        ranks = {rank.number for rank, _ in lacking}
        where = f" on rank {short_ranges(ranks)}" if len(ranks) < len(self._agent.ranks.all) else ""
        classes = ", ".join(dict.fromkeys(name for _, layer in lacking for _, name in layer.kernels))
        return f"No kernel with '{required}' in its name ran{where}, in the experts of {classes}."

    def _environment(self, ranks: Sequence["Rank"]) -> ServerEnvironment:
        each = [rank.description.environment for rank in ranks]
        return ServerEnvironment(
            libraries=_merged([one.libraries for one in each]),
            plugins=_merged([one.plugins for one in each]),
            devices=[one.device for one in each if one.device],
            driver=", ".join(dict.fromkeys(one.driver for one in each if one.driver)) or None,
            variables=sorted(self._variables({name for one in each for name in one.variables})),
        )

    def _variables(self, seen: set[str]) -> set[str]:
        """An engine sets some for its own workers. Only of a server that moecheck started is it known which."""
        if self._target.url:
            return seen
        return seen.intersection(os.environ).union(self._target.server.env)


def _merged(versions: Sequence[dict[str, str]]) -> dict[str, str]:
    names = dict.fromkeys(name for own in versions for name in own)
    return {name: ", ".join(dict.fromkeys(own.get(name, "missing") for own in versions)) for name in names}


def _replicas_note(ranks: Sequence["Rank"]) -> list[str]:
    firsts = [rank for rank in ranks if rank.description.rank == 0]
    if len(firsts) < 2:
        return []
    places = ", ".join(f"rank {rank.number} (process {rank.description.process})" for rank in firsts)
    return [f"Ranks are counted through {len(firsts)} replicas, which begin at {places}."]
