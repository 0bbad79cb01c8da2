"""The engine of one rank. Every rank is asked the same things in the same order."""

import io
from contextlib import redirect_stderr
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from moecheck.engines.transformers.engine import LocalEngine
from moecheck.engines.transformers.ranks import group
from moecheck.engines.transformers.ranks.group import pickled, unpickle
from moecheck.engines.transformers.ranks.shard import Shard

LISTS = ("layers_bypassed", "delegates_to", "layers_unquantized")


class RankEngine(LocalEngine):
    deployment_class = Shard

    def load(self) -> None:
        with redirect_stderr(io.StringIO()):  # the proxy shows one progress line for all
            group.collect(self.model is not None)

    def ran(self) -> dict[str, Any]:
        """What went wrong on any rank counts."""
        ranks = group.collect(super().ran() | self._measure_split())
        ran = ranks[0] | {key: sorted({entry for rank in ranks for entry in rank[key]}) for key in LISTS}
        ran |= {key: min(rank[key] for rank in ranks) for key in ("tp", "ep")}
        ran["fell_back_to"] = next((rank["fell_back_to"] for rank in ranks if rank["fell_back_to"]), None)
        ran["mismatches"] = next((rank["mismatches"] for rank in ranks if rank["mismatches"]), [])
        size = dist.get_world_size()
        if ran["ep"] != size:
            message = f"The experts are not sharded over {size} ranks: a rank holds 1/{ran['ep']} of a layer's."
            ran["mismatches"].append({"message": message, "cause": "experts not sharded"})
        if ran["tp"] != self.deployment.target.tp:
            message = f"The weights outside the experts are split {ran['tp']} ways, not {self.deployment.target.tp}."
            ran["mismatches"].append({"message": message, "cause": "not tensor-parallel"})
        return ran

    def fault_is_dormant(self) -> bool:
        """A fault of one expert triggers only on the rank that holds it."""
        return all(group.collect(super().fault_is_dormant()))

    def _measure_split(self) -> dict[str, int]:
        """From the shapes of what this rank holds."""
        weights = self.model.parameters()
        is_split = any(isinstance(whole, DTensor) and whole.to_local().shape != whole.shape for whole in weights)
        return {
            "tp": dist.get_world_size() if is_split else 1,
            "ep": min(layer.shares for layer in self.deployment.layers),
        }

    def ask_agent(self, method: str, pickled_arguments: bytes) -> bytes:
        answer = getattr(self.agent, method)(*unpickle(pickled_arguments))
        return pickled(answer if group.is_leader() else None)

    def _takes_graphs(self) -> bool:
        return False
