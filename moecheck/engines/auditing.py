"""The optional protocols of engines that can reach inside a model's MoE layers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from moecheck.auditor.report import Change
from moecheck.engines.protocol import ScoreRequest

if TYPE_CHECKING:  # these import torch
    from moecheck.auditor.protocol import EngineLayer
    from moecheck.tracer.trace import Tracer

RANDOM_WEIGHTS = "The weights are random: the kernel is checked at this model's shape, and its checkpoint is not."
NONE_QUANTIZED = "The checkpoint leaves these layers' experts unquantized, so no quantized kernel was audited."


@dataclass(frozen=True)
class AuditRequest:
    batches: Sequence[Sequence[ScoreRequest]] = ()  # whose forward passes give the real rows
    top_k: int = 1  # of their logprobs, should `replay` ask for the same batches next
    layers: Sequence[int] = ()  # these alone, without loading the model. Empty: all
    expert_tp: int = 1


@dataclass(frozen=True)
class TraceRequest:
    text: Sequence[int]  # that the prompts are taken from
    opening: Sequence[int]  # of each prompt
    max_position: int
    seed: int = 0
    logged: Sequence[list[int]] = ()  # the prompts of the user's own requests


@runtime_checkable
class Auditable(Protocol):
    def audited_layers(self, request: AuditRequest) -> AbstractContextManager[Sequence["EngineLayer"]]: ...


@runtime_checkable
class Seedable(Protocol):
    def layer_to_seed(self) -> int:
        """With random weights and no --layers: the first MoE layer that is quantized, or else the first."""


@runtime_checkable
class HasAgent(Protocol):
    """An auditable engine in another process, which its agent may fail to reach."""

    def keep_only(self, layers: Sequence[int]) -> None:
        """Before anything else: these layers are all that will be asked of it."""

    def prepare_audit(self) -> None:
        """Raises Unsupported or AgentError if there can be no audit."""


@runtime_checkable
class Balancing(Protocol):
    """A server that may move its experts from rank to rank while it runs."""

    def balances_load(self) -> bool: ...

    def rebalance(self) -> str | None:
        """Sends traffic until it has moved some. Or else returns why it has not."""


@runtime_checkable
class Traceable(HasAgent, Protocol):
    """A server whose agent can tap its own steps."""

    def add_tap(self) -> None:
        """Before the server starts, since the tap must be in its graphs."""

    def prepare_trace(self) -> None:
        """Raises Unsupported or AgentError if there can be no trace."""

    def traced(self, request: TraceRequest) -> AbstractContextManager["Tracer"]:
        """Sends the traffic. The tapped rows are kept until the context ends."""


@runtime_checkable
class Injectable(Protocol):
    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        """Every change, with faults of one layer or expert placed on this pair."""

    def changed(self, change: Change) -> AbstractContextManager[None]:
        """Make the change, with the record of what ran started afresh, and undo it afterwards."""

    def fault_is_dormant(self) -> bool:
        """A fault is injected, and has not triggered. This is no part of `ran`, which the detectors read."""
