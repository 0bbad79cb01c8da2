"""The border between the auditor and an engine.

Shapes, here and in the whole package: T tokens, K slots a token, E experts, H hidden, I intermediate.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moecheck.auditor.model import Expert, StoredLayer
from moecheck.auditor.placement import Placement
from moecheck.errors import KernelError, NoVerdict
from moecheck.formats.activations import ActivationFormat

PADDING_ID = -1


class OutOfMemory(NoVerdict):
    """In one call. A smaller one may still run."""


class DeviceCrashed(KernelError):
    """No other call can follow."""

    is_crash = True


@dataclass(frozen=True)
class Call:
    """One call of a layer's routed experts."""

    hidden_states: Tensor  # [T, H]
    topk_ids: Tensor  # [T, K]
    topk_weights: Tensor  # [T, K]
    router_logits: Tensor | None = None  # [T, E], for a kernel that routes by itself. They lead to the two above

    def __len__(self) -> int:
        return len(self.hidden_states)

    def __getitem__(self, rows: Tensor | slice) -> "Call":
        return self.map(lambda part: part[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        logits = None if self.router_logits is None else change(self.router_logits)
        return Call(change(self.hidden_states), change(self.topk_ids), change(self.topk_weights), logits)

    @staticmethod
    def join(calls: Sequence["Call"]) -> "Call":
        names = [name for name, part in vars(calls[0]).items() if part is not None]
        return Call(**{name: torch.cat([getattr(call, name) for call in calls]) for name in names})


def by_rank(result: Tensor) -> Tensor:
    """[ranks, T, n], of what a `run` method gave."""
    return result if result.ndim == 3 else result[None]


def join_by_rank(results: Sequence[Tensor]) -> Tensor:
    """[ranks, all T, n]. A result with one copy stands for every rank's."""
    copies = [by_rank(result) for result in results]
    ranks = max(map(len, copies))
    return torch.cat([each.expand(ranks, -1, -1) for each in copies], dim=1)


def stack_if_unequal(copies: Sequence[Tensor]) -> Tensor:
    """The ranks' copies of one result. Equal ones need to be judged only once."""
    if all(copy is copies[0] or torch.equal(copy, copies[0]) for copy in copies[1:]):
        return copies[0]
    return torch.stack(list(copies))


@dataclass(frozen=True)
class RealCall:
    """A call that a forward pass made."""

    call: Call
    output: Tensor | None
    error: str = ""  # if there is no output, what the kernel did instead


@dataclass(frozen=True)
class FailingCall:
    """A row fails if the norm of (output - expected) * column_weights is over size * limits."""

    call: Call
    observed: Tensor  # [T, H]
    expected: Tensor  # [T, H]
    column_weights: Tensor  # [H]
    size: Tensor  # [T]
    limits: Tensor  # [T]


@dataclass(frozen=True)
class LayerSpec:
    number: int  # as in the checkpoint's names
    expert_count: int
    top_k: int
    hidden_size: int
    dtype: torch.dtype
    device: torch.device
    activations: ActivationFormat | None = None  # what the kernel quantizes its inputs to
    packed: bool = False  # it dequantizes the weights itself
    shards: int = 1  # each expert's width is cut into this many, and their outputs are added
    takes_logits: bool = False
    inplace: bool = False  # it may write to hidden_states
    padding: bool = False  # it accepts rows with PADDING_ID, and rows of NaN
    distinct_ids: bool = False  # it may count on a token naming no expert twice
    max_tokens: int | None = None  # the most that the engine puts into one call
    handovers: tuple[int, ...] = ()  # token counts from which another kernel runs
    shows_choice: bool = False  # it takes logits, and has `run_choice`
    marks_padding: bool = False  # each padding row has PADDING_ID, and what an earlier step left there
    copies: tuple[int | str, ...] = ()  # of a stacked result: ranks, and then ways to split the rows
    is_drafter: bool = False


class EngineLayer(Protocol):
    """One MoE layer of a running model. All but `spec` is used only inside `opened`.

    The `run` methods raise KernelError where the engine's code fails, and OutOfMemory where memory runs out. Where each
    rank goes on with a copy of its own, they may give all of them, stacked in a first dimension.
    """

    @property
    def spec(self) -> LayerSpec: ...

    def opened(self) -> AbstractContextManager[StoredLayer]:
        """Makes the layer ready to run. Gives what the checkpoint and its config say, never what the engine does."""

    def run_experts(self, call: Call) -> Tensor:
        """The weighted sum of the routed experts, [T, H]. It hands the call's own tensors to the kernel."""

    def run_router(self, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
        """The ids and weights that the experts would get. None: they are out of sight."""

    def run_choice(self, hidden_states: Tensor) -> Tensor | None:
        """The ids [T, K] that the kernel chooses from the block's own logits, in any order. None: it gave none.

        Only a layer whose spec has `shows_choice` needs it.
        """

    def run_block(self, hidden_states: Tensor) -> Tensor:
        """Router, routed experts, routed scale, shared expert and reduction, [T, H]."""

    def placement(self) -> Placement | None:
        """Which ranks have each expert. None: that is out of sight."""

    def real_calls(self) -> Sequence[RealCall]:
        """Without any, the audit seeds its own rows."""

    def loaded_experts(self) -> Sequence[Expert] | None:
        """The weights that the engine holds. None: it has repacked them, or they are out of sight."""

    def kernels(self) -> Sequence[str]:
        """The names of those that ran."""

    def reproduction(self, failing: FailingCall) -> dict[str, bytes]:
        """Files, by name, that repeat the call without moecheck. There may be none."""
