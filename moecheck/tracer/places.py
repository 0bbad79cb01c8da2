"""The positions of all followed sequences, one after the other, and what earlier layers have left of each."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.tracer.judge import Judged, Population
from moecheck.tracer.recording import TappedSequence


class Places:
    def __init__(self, sequences: Sequence[TappedSequence], of_rows: Population) -> None:
        self._lengths, self._row_count = [len(sequence.rows) for sequence in sequences], len(of_rows.is_first)
        self.rows = torch.tensor([row for sequence in sequences for row in sequence.rows], dtype=torch.long)
        is_own = [place >= sequence.cached for sequence in sequences for place in range(len(sequence.rows))]
        self._is_own = torch.tensor(is_own, dtype=torch.bool)  # and not a cached prefix, which is judged once
        self._is_lost = torch.zeros_like(self._is_own)  # the stream there is not known
        groups = [torch.isin(self.rows, group).nonzero()[:, 0] for group in of_rows.groups]
        self.population = Population(groups, of_rows.is_first[self.rows])
        self.positions = torch.tensor([place for length in self._lengths for place in range(length)], dtype=torch.long)
        self.strays = torch.zeros_like(self._is_own)  # past their limit in a link where too few rows were
        self.inherited = torch.zeros(len(self.rows))  # the error that earlier faults may have left
        self.carried = torch.zeros(len(self.rows))  # and that the last link's rounding may have

    @property
    def is_judged(self) -> Tensor:
        return self._is_own & ~self._is_lost

    def of(self, rows: Tensor) -> Tensor:
        """[N, ...] -> [M, ...]"""
        return rows[self.rows.to(rows.device)]

    def by_row(self, judged: Judged) -> Judged:
        rows, parts = self.rows[self._is_own], vars(judged).values()
        return Judged(*(part.new_zeros(self._row_count).index_copy(0, rows, part[self._is_own]) for part in parts))

    def lose(self, places: Tensor) -> None:
        if places.any():
            self._is_lost |= self._onward(places.float()).bool()

    def lose_after(self, places: Tensor) -> None:
        if places.any():
            self.lose(torch.cat([F.pad(part[:-1], (1, 0)) for part in places.split(self._lengths)]))

    def inherit(self, errors: Tensor) -> None:
        self.inherited = torch.maximum(self.inherited, self._onward(errors))

    def _onward(self, values: Tensor) -> Tensor:
        """Attention carries a place's error to those after it."""
        return torch.cat([part.cummax(dim=0).values for part in values.split(self._lengths)])
