"""What an engine's agent provides. Shapes: T tokens, K slots a token, E experts, H hidden."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from .tap import Tap
from .wire import Tensors

# Takes the place of the experts' kernel. It is given the call, and a function that makes it.
Interceptor = Callable[[Tensors, Callable[[], Tensor]], Tensor]
Result = TypeVar("Result")


@dataclass(frozen=True)
class LayerFacts:
    number: int  # as in the checkpoint's names. A drafter's go on from the model's depth
    kernels: list[tuple[int, str]]  # each one's class, after the number of tokens from which it runs
    weights: str | None  # the format that the kernel was built for. None: not quantized
    activations: str | None
    takes_logits: bool
    shards: int  # ranks that split each expert's width
    experts_are_reduced: bool  # over the ranks that have the same rows. If not, moecheck adds their outputs
    block_is_reduced: bool | None  # None: the engine does not say, and moecheck compares the ranks' outputs
    shows_choice: bool = False  # a kernel that takes logits can write out the experts that it chose
    distribution: str | None = None  # that has the kernel's class
    shard: int = 0  # this rank's
    is_sequence_parallel: bool = False  # the block hands its experts only this rank's chunk of its rows
    marks_padding: bool = False  # the engine gives padding rows the expert -1
    is_drafter: bool = False
    latent_size: int | None = None  # the width of the experts' rows, where that is not the block's
    weight_on_input: bool = False  # topk_weights multiply an expert's input, and not its output


class Layer(Protocol):
    """A call has hidden_states [T, H], and either topk_ids and topk_weights [T, K] or router_logits [T, E].

    Its ids are those of physical experts. They differ from the checkpoint's only under load balancing.
    """

    @property
    def facts(self) -> LayerFacts: ...

    def in_context(self, row_counts: Sequence[int], work: Callable[[], Result]) -> Result:
        """Does the work with what the engine needs around a call. `row_counts` has each data rank's."""
        with torch.no_grad():
            return work()

    def run_experts(self, call: Tensors) -> Tensor: ...

    def run_block(self, hidden_states: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Only a layer that routes by `token_ids` [T] is given them."""

    def run_choice(self, call: Tensors) -> Tensor:
        """The topk_ids of a call with logits. Only a layer whose facts have `shows_choice` needs it."""
        raise Unsupported("does not show the experts that its kernel chooses")

    def intercepted(self, interceptor: Interceptor) -> AbstractContextManager[None]:
        """For the block's calls of its experts, also in a forward pass."""

    def held_experts(self) -> list[int]:
        """The physical experts that this rank has, whole or a shard of them."""

    def physical_ids(self) -> Tensor | None:
        """As placement.py has them, and as they are now. None: each expert is its own."""
        return None

    def output_factors(self, physical_id: int) -> list[Tensor]:
        """Views of the live tensors that its output is proportional to. None on a rank that lacks it."""


@dataclass(frozen=True)
class Layout:
    """A replica's ranks work together. Those of one data rank have the same rows."""

    ranks: int = 1  # of one replica
    data_rank: int = 0
    replica: int = 0
    replicas: int = 1  # as far as the engine knows
    rebalance_interval: int | None = None  # in steps


@dataclass(frozen=True)
class Model:
    """One rank's part."""

    layers: Sequence[Layer]
    device: torch.device
    dtype: torch.dtype
    hidden_size: int
    layout: Layout
    max_tokens: int  # of one data rank, in one forward pass
    has_graphs: bool
    engine: str = ""  # its package
    drafter: str | None = None  # its checkpoint, if that is not the model's
    norm_weights: Sequence[Tensor] = ()  # to dither
    tap: Tap | None = None
    drafter_taps: Sequence[Tap] = ()
    untraceable: str | None = None  # why it can have no tap. It goes on from 'the server'
    module: torch.nn.Module | None = None  # for faults outside the MoE blocks, as is the next
    kv_cache: Callable[[int], Sequence[Tensor]] = lambda layer: ()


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
