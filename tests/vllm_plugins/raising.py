"""With RAISING_SIZE set, the experts raise in a call of so many rows."""

import os
from functools import cache


def raising(forward, size):
    def checked(self, x, *others, **named):
        if len(x) == size:
            raise RuntimeError("no such tile")
        return forward(self, x, *others, **named)

    return checked


@cache
def load():
    if not (size := os.environ.get("RAISING_SIZE")):
        return
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    for name in ("forward_modular", "forward_monolithic"):
        setattr(RoutedExperts, name, raising(getattr(RoutedExperts, name), int(size)))
