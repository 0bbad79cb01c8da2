"""--expert-tp: each expert cut along its width, as a server's tensor parallelism does, in one process."""

import copy
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor, nn

from moecheck.auditor.protocol import Call
from moecheck.engines.transformers.layers import LayerCall, MoeLayer, join_gate_up, split_gate_up
from moecheck.errors import UsageError
from moecheck.formats.packing import Packed, PackedWeights
from moecheck.formats.weights import WeightFormat

WIDTH_NAMES = ("intermediate_dim", "intermediate_size", "expert_dim")


def require_cuttable(layer: MoeLayer, count: int, packed_format: WeightFormat | None) -> None:
    group = (packed_format.block_columns if packed_format else None) or 1
    if count > 1 and getattr(layer.experts, "has_post_expert_norm", False):
        raise UsageError("These experts end in a norm, so their shards' outputs cannot be added. Audit them uncut.")
    if count > 1 and layer.width % (count * group):
        unit = f" in whole groups of {group}" if group > 1 else ""
        raise UsageError(
            f"Experts {layer.width} wide cannot be cut evenly into {count} shards{unit}. Choose a divisor."
        )


class ShardedExperts:
    """Calls the backend on each shard, and adds the outputs. Only the latest layer's shards are held."""

    def __init__(self, backend: LayerCall, count: int) -> None:
        self._backend = backend
        self._shards = lru_cache(maxsize=1)(lambda layer: [_shard(layer, rank, count) for rank in range(count)])

    def __call__(self, layer: MoeLayer, call: Call) -> Tensor:
        total = torch.zeros_like(call.hidden_states, dtype=torch.float32)
        for shard in self._shards(layer):
            output = self._backend(shard, call)
            if not isinstance(output, Tensor) or (output.shape, output.dtype) != (
                total.shape,
                call.hidden_states.dtype,
            ):
                return output  # for the dispatcher to report
            total += output
            if hasattr(layer.experts, "packed"):
                layer.experts.packed.was_read |= shard.experts.packed.was_read
        return total.to(call.hidden_states.dtype)


def _shard(layer: MoeLayer, rank: int, count: int) -> MoeLayer:
    whole, (first, down) = layer.experts, layer.matrix_names

    def rows(tensor: Tensor) -> Tensor:
        """[E, out, ...] of the first matrix."""
        if not whole.has_gate:
            return tensor.chunk(count, dim=1)[rank].contiguous()
        gate, up = (half.chunk(count, dim=1)[rank] for half in split_gate_up(tensor, layer.is_concatenated))
        return join_gate_up(gate, up, layer.is_concatenated)

    def columns(tensor: Tensor) -> Tensor:
        return tensor.chunk(count, dim=2)[rank].contiguous() if tensor.shape[2] > 1 else tensor

    tensors = {
        name: layer.oriented(cut(layer.oriented(getattr(whole, name))))
        for name, cut in ((first, rows), (down, columns))
    }
    if whole.has_bias:  # the second is added once
        tensors[f"{first}_bias"] = rows(getattr(whole, f"{first}_bias"))
        tensors[f"{down}_bias"] = getattr(whole, f"{down}_bias") * (rank == 0)
    experts = copy.copy(whole)
    vars(experts).pop("forward", None)
    experts._parameters = {name: nn.Parameter(tensor.contiguous(), False) for name, tensor in tensors.items()}
    vars(experts).update({name: layer.width // count for name in WIDTH_NAMES if name in vars(whole)})
    if hasattr(whole, "packed"):
        cuts = {first: rows, down: columns}
        experts.packed = PackedWeights(
            {name: Packed(*map(cuts[name], vars(packed).values())) for name, packed in whole.packed.data.items()}
        )
    return replace(layer, experts=experts)
