"""Which ranks have each expert of a layer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Placement:
    """Load balancing gives an expert several replicas. One with fewer than `replica` goes round its own."""

    holders: list[list[tuple[int, ...]]] = field(default_factory=list)  # by expert and replica: the ranks
    shards: dict[int, int] = field(default_factory=dict)  # by rank: its part of each expert's width
    physical_ids: list[list[int]] | None = None  # by expert and replica. None: the load is not balanced
    replica: int = 0  # that the experts' calls go to

    @property
    def replicas(self) -> int:
        return max(map(len, self.holders), default=1)

    @property
    def is_expert_parallel(self) -> bool:
        return any(len(ranks) < len(self.shards) for replicas in self.holders for ranks in replicas)

    def count(self, expert: int) -> int:
        return len(self.holders[expert])

    def ranks_of(self, experts: Iterable[int]) -> set[int]:
        return {rank for expert in experts for rank in self.holders[expert][self.replica % self.count(expert)]}

    @contextmanager
    def calling(self, replica: int) -> Iterator[None]:
        self.replica = replica
        try:
            yield
        finally:
            self.replica = 0
