"""What an engine's agent provides. Shapes: T tokens, K slots a token, E experts, H hidden."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .tap import Tap
from .wire import Tensors

# Takes the place of the experts' kernel. It is given the call, and a function that makes it.
Interceptor = Callable[[Tensors, Callable[[], Tensor]], Tensor]


@dataclass(frozen=True)
class LayerFacts:
    number: int  # as in the checkpoint's names
    kernels: list[tuple[int, str]]  # each one's class, after the number of tokens from which it runs
    weights: str | None  # the format that the kernel was built for. None: not quantized
    activations: str | None
    takes_logits: bool
    shards: int  # ranks that split each expert's width
    experts_are_reduced: bool  # over the ranks. If not, moecheck adds their outputs
    block_is_reduced: bool | None  # None: the engine does not say, and moecheck compares the ranks' outputs
    shows_choice: bool = False  # a kernel that takes logits can write out the experts that it chose


class Layer(Protocol):
    """A call has hidden_states [T, H], and either topk_ids and topk_weights [T, K] or router_logits [T, E]."""

    @property
    def facts(self) -> LayerFacts: ...

    def run_experts(self, call: Tensors) -> Tensor: ...

    def run_block(self, hidden_states: Tensor) -> Tensor: ...

    def run_choice(self, call: Tensors) -> Tensor:
        """The topk_ids of a call with logits. Only a layer whose facts have `shows_choice` needs it."""

    def intercepted(self, interceptor: Interceptor) -> AbstractContextManager[None]:
        """For the block's calls of its experts, also in a forward pass."""

    def output_factors(self, expert: int) -> list[Tensor]:
        """Views of the live tensors that the expert's output is proportional to. None on a rank that lacks it."""


@dataclass(frozen=True)
class Model:
    """One rank's part."""

    layers: Sequence[Layer]
    device: torch.device
    dtype: torch.dtype
    ranks: int
    max_tokens: int  # in one forward pass
    has_graphs: bool
    calling: Callable[[int], AbstractContextManager[Any]]  # what the engine needs around a call of so many tokens
    norm_weights: Sequence[Tensor] = ()  # to dither
    tap: Tap | None = None
    module: torch.nn.Module | None = None  # for faults outside the MoE blocks, as is the next
    kv_cache: Callable[[int], Sequence[Tensor]] = lambda layer: ()
    uncallable: str | None = None  # why its layers can be tapped but not called. It goes on from 'the server'


class Unsupported(Exception):
    """The server is set up in a way that the agent does not follow. The message goes on from 'the server'."""


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """An attribute of this instance, in front of its class's."""
    before = vars(owner).get(name)
    vars(owner)[name] = replacement
    try:
        yield
    finally:
        del vars(owner)[name]
        if before is not None:
            vars(owner)[name] = before
