"""Tells garbled model output from healthy text, with no model and no dictionary."""

from .detector import detect

__all__ = ["LOOPS", "detect", "is_broad"]

# What small models do when they are healthy and decode greedily.
LOOPS = {"phrase-loop", "token-loop"}


def is_broad(garbled: int, total: int) -> bool:
    return garbled >= total / 2 and garbled > 0
