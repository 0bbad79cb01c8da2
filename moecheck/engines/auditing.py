"""The optional protocol of engines that can reach inside a model's MoE layers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from moecheck.config.recipe import AuditSettings
from moecheck.engines.protocol import ScoreRequest


@dataclass
class Deviation:
    """One way in which one layer differs from its oracle or its checkpoint."""

    layer: int
    source: str  # "kernel", "weights" or "inputs"
    cause: str
    detail: str = ""
    error: float | None = None  # relative, of the worst row
    limit: float | None = None
    factor: float | None = None
    experts: list[int] = field(default_factory=list)
    token_counts: list[int] = field(default_factory=list)  # empty: at every count tried
    occasion: str = ""  # what else it takes, such as "on large inputs"


@dataclass
class AuditReport:
    coverage: dict[str, Any]
    deviations: list[Deviation]
    notes: list[str]
    reproduction: dict[str, bytes]  # file name -> content


@runtime_checkable
class Auditable(Protocol):
    def audit(
        self, batches: Sequence[Sequence[ScoreRequest]], top_k: int, settings: AuditSettings
    ) -> Iterator[AuditReport]:
        """Audit on these probes, with a report after each batch. Scoring the same batches next costs nothing."""

    def audit_layers(self, layers: Sequence[int], settings: AuditSettings) -> AuditReport:
        """Audit these layers on seeded inputs, without loading the model."""


@dataclass(frozen=True)
class Change:
    """A fault or a harmless change that `selftest` can make."""

    name: str  # for a fault, as --inject takes it
    kind: str
    harmless: bool
    obstacle: str | None = None  # why it cannot apply to this target


@runtime_checkable
class Injectable(Protocol):
    def changes(self, rare_layer: int, rare_expert: int) -> list[Change]:
        """Every change, with faults of one layer or expert placed on this pair."""

    def changed(self, change: Change) -> AbstractContextManager[None]:
        """Make the change, with the record of what ran started afresh, and undo it afterwards."""
