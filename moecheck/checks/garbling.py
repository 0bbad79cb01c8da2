"""How much garbling a healthy model is allowed."""

# What small models do when they are healthy and decode greedily.
LOOPS = {"phrase-loop", "token-loop"}


def is_broad(garbled: int, total: int) -> bool:
    return garbled >= total / 2 and garbled > 0
