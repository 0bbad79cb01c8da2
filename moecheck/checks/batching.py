"""Grouping texts for scoring. Padding costs as much as a real token, and each batch costs a read of the weights."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")

TOKENS_IN_A_BATCH = 1024
MAX_PADDING_ADDED = 64


def padded_batches(items: Iterable[Item], length: Callable[[Item], int]) -> list[list[Item]]:
    """Neighbours share a batch while their lengths are alike. The order is kept."""
    batches: list[list[Item]] = []
    width = 0
    for item in items:
        rows, wider = len(batches[-1]) if batches else 0, max(width, length(item))
        added_padding = wider * (rows + 1) - width * rows - length(item)
        if rows and wider * (rows + 1) <= TOKENS_IN_A_BATCH and added_padding <= MAX_PADDING_ADDED:
            batches[-1].append(item)
            width = wider
        else:
            batches.append([item])
            width = length(item)
    return batches
