"""The engine of one rank. Every rank is asked the same things in the same order."""

import io
from contextlib import redirect_stderr

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moecheck.auditor.protocol import stack_if_unequal
from moecheck.causes import Cause
from moecheck.engines.transformers.engine import LocalEngine
from moecheck.engines.transformers.ranks import group
from moecheck.engines.transformers.ranks.group import pickled, unpickle
from moecheck.engines.transformers.ranks.shard import Shard
from moecheck.store.ran import Mismatch, Ran


class RankEngine(LocalEngine):
    deployment_class = Shard

    def load(self) -> None:
        with redirect_stderr(io.StringIO()):  # the proxy shows one progress line for all
            group.collect(self.model is not None)

    def ran(self) -> Ran:
        """What went wrong on any rank counts."""
        ranks: list[Ran] = group.collect(super().ran().model_copy(update=self._measure_split()))
        tp, ep = min(rank.tp for rank in ranks), min(rank.ep for rank in ranks)
        mismatches = next((rank.mismatches for rank in ranks if rank.mismatches), [])
        combined = {
            "tp": tp,
            "ep": ep,
            "layers_bypassed": sorted({layer for rank in ranks for layer in rank.layers_bypassed}),
            "delegates_to": sorted({name for rank in ranks for name in rank.delegates_to}),
            "layers_unquantized": sorted({layer for rank in ranks for layer in rank.layers_unquantized}),
            "fell_back_to": next((rank.fell_back_to for rank in ranks if rank.fell_back_to), None),
            "mismatches": mismatches + self._layout_mismatches(tp, ep),
        }
        return ranks[0].model_copy(update=combined)

    def fault_is_dormant(self) -> bool:
        """A fault of one expert triggers only on the rank that holds it."""
        return all(group.collect(super().fault_is_dormant()))

    def _layout_mismatches(self, tp: int, ep: int) -> list[Mismatch]:
        mismatches, size = [], dist.get_world_size()
        if ep != size:
            message = f"The experts are not sharded over {size} ranks: a rank holds 1/{ep} of a layer's."
            mismatches.append(Mismatch(message=message, cause=Cause.EXPERTS_NOT_SHARDED))
        if tp != self.deployment.target.tp:
            message = f"The weights outside the experts are split {tp} ways, not {self.deployment.target.tp}."
            mismatches.append(Mismatch(message=message, cause=Cause.NOT_TENSOR_PARALLEL))
        return mismatches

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
        if method == "run_block":
            answer = _every_ranks(answer)
        if method == "run_experts":
            answer = _every_ranks(answer[0]), answer[1]
        return pickled(answer if group.is_leader() else None)

    def _takes_graphs(self) -> bool:
        return False


def _every_ranks(output: Tensor) -> Tensor:
    return stack_if_unequal(group.collect(output.cpu()))
