"""The optional protocol of engines that draft tokens and then verify them."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from moecheck.engines.protocol import GenerateRequest, Generation


@dataclass(frozen=True)
class Speculated:
    generation: Generation
    steps: int  # forward passes of the target model, the prompt's included. With no drafting, one for each token


@runtime_checkable
class Speculating(Protocol):
    @property
    def speculates(self) -> bool: ...

    def speculate(self, request: GenerateRequest) -> Speculated:
        """Generate greedily with drafting, and nothing else in flight."""
