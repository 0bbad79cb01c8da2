"""Decode steps replayed as CUDA graphs. On a GPU, launching a step's thousands of kernels takes longer than they do."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.engines.transformers.decoding.cache import SlotCache, Step

Forward = Callable[[Tensor, Step], Tensor]  # token ids [T] -> logits [T, V]

# A step reads all the weights whatever its size, so a few sizes, each this many times the last, lose little.
SIZE_RATIO = 4
SMALLEST = 8


@dataclass(frozen=True)
class Captured:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor  # [2, size]: each row's token, and its place in the row's cache
    logits: Tensor


class GraphedSteps:
    """One token a row. A graph's size is fixed, so free slots are fed too; a prefill overwrites what they store."""

    def __init__(self, forward: Forward, cache: SlotCache, device: torch.device) -> None:
        self._forward, self._cache, self._device = forward, cache, device
        self._captured: dict[int, Captured | None] = {}

    def step(self, tokens: list[int], places: list[int]) -> Tensor | None:
        """None if the backend cannot be captured at this size."""
        size = self._cache.slots
        while size // SIZE_RATIO >= max(len(tokens), SMALLEST):
            size //= SIZE_RATIO
        spare = size - len(tokens)
        inputs = torch.tensor([tokens + tokens[:1] * spare, places + [0] * spare], device=self._device)
        if size not in self._captured:
            with torch.cuda.device(self._device):
                self._captured[size] = self._capture(inputs.clone())
        if (captured := self._captured[size]) is None:
            return None
        captured.inputs.copy_(inputs)
        captured.graph.replay()
        return captured.logits[: len(tokens)]

    def _capture(self, inputs: Tensor) -> Captured | None:
        def run() -> Tensor:
            return self._forward(inputs[0], Step.of_one_token_each(self._cache, inputs[1]))

        # A kernel that waits for the GPU cannot be captured, and a failed capture leaves torch in a bad state.
        try:
            with _forbidding_waits():
                run()
        except Exception:  # the ordinary path runs next, and reports whatever is a real error
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = run()
        return Captured(graph, inputs, logits)


@contextmanager
def _forbidding_waits() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
