"""Recording each MoE layer's routing, and a sketch of its output, during a forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moecheck.engines.protocol import LayerTrace
from moecheck.engines.transformers.layers import MoeLayer

SKETCH_WIDTH = 4
FLOAT16_MAX = 65504


class Tracer:
    def __init__(self, layers: Sequence[MoeLayer], positions: Tensor) -> None:
        self._layers, self._positions = layers, positions
        # By layer. Of a layer that a looped model runs several times, the first pass is kept.
        self._routing: dict[int, np.ndarray] = {}
        self._weights: dict[int, np.ndarray] = {}
        self._sketches: dict[int, np.ndarray] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._layers:
                on_call = partial(self._record_routing, layer)
                hooks.enter_context(layer.experts.register_forward_pre_hook(on_call, with_kwargs=True))
                hooks.enter_context(layer.block.register_forward_hook(partial(self._record_output, layer)))
            yield

    def trace(self, part: slice) -> LayerTrace:
        records = (self._routing, self._weights, self._sketches)
        return LayerTrace(*(np.stack([layer[part] for layer in record.values()], axis=1) for record in records))

    def _record_routing(self, layer: MoeLayer, _: Any, arguments: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        _, index, weights = (self._wanted(tensor) for tensor in (*arguments, *named.values()))
        compact = np.min_scalar_type(layer.expert_count * layer.shares - 1)
        self._routing.setdefault(layer.number, index.sort().values.cpu().numpy().astype(compact))
        shares = torch.stack([weights.float().sum(1), weights.float().amax(1)], dim=1)
        self._weights.setdefault(layer.number, _as_half(shares))

    def _record_output(self, layer: MoeLayer, _module: Any, _arguments: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        rows = self._wanted(hidden.reshape(-1, hidden.shape[-1])).float()
        self._sketches.setdefault(layer.number, _as_half(rows @ _projection(rows.shape[1]).to(rows.device)))

    def _wanted(self, rows: Tensor) -> Tensor:
        return rows[self._positions.to(rows.device)]


@cache
def _projection(width: int) -> Tensor:
    # RandomState's stream is frozen by NumPy's compatibility policy; stored sketches depend on that.
    signs = np.random.RandomState(0).randint(0, 2, size=(width, SKETCH_WIDTH)) * 2 - 1
    return torch.from_numpy(signs / np.sqrt(width)).float()


def _as_half(values: Tensor) -> np.ndarray:
    return values.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().cpu().numpy()
