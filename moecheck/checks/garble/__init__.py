"""Tells garbled model output from healthy text, with no model and no dictionary."""

from .collapse import around_collapse, is_soup, is_stuck
from .detector import detect

__all__ = ["LOOPS", "around_collapse", "detect", "is_broad", "is_soup", "is_stuck"]

# What small models do when they are healthy and decode greedily.
LOOPS = {"phrase-loop", "token-loop"}


def is_broad(garbled: int, total: int) -> bool:
    return garbled >= total / 2 and garbled > 0
