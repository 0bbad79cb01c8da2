"""Faults outside the experts call: in the router and the shared expert. Each wraps that module's forward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moecheck.engines.transformers.layers import MoeLayer

Forward = Callable[[], Any]  # the correct call, with its arguments bound

SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
SIGMOIDS = (F.sigmoid, torch.sigmoid, Tensor.sigmoid)


def find_shared_expert(layer: MoeLayer) -> nn.Module | None:
    children = layer.block.named_children()
    return next((child for name, child in children if name.startswith("shared") and "gate" not in name), None)


class _Rewrite(TorchFunctionMode):
    """Routers differ in everything but the torch functions that they call."""

    def __init__(self, rule: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._rule = rule

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return self._rule(function, args[0], result) if args else result


def wrong_scoring(forward: Forward, _: float) -> Any:
    def swap(function: Any, logits: Tensor, result: Tensor) -> Tensor:
        if function in SOFTMAXES:
            return F.normalize(logits.sigmoid(), p=1, dim=-1).to(result.dtype)
        if function is F.softplus:  # DeepSeek V4 takes the root of it
            return logits.sigmoid().square()
        return logits.softmax(dim=-1) if function in SIGMOIDS else result

    with _Rewrite(swap):
        return forward()


def round_logits(forward: Forward, _: float) -> Any:
    with _Rewrite(lambda function, _, result: result.bfloat16().to(result.dtype) if function is F.linear else result):
        return forward()


def flip_renormalisation(forward: Forward, _: float) -> Any:
    """Dropped where the weights sum to one, and forced where they do not."""
    outputs = forward()
    index = next(output for output in outputs if not output.is_floating_point())
    weights = next(output for output in outputs if output.is_floating_point() and output.shape == index.shape)
    logits = next(output for output in outputs if output is not index and output is not weights)
    total = weights.sum(dim=-1, keepdim=True)
    is_normalised = (total - 1).abs().max() < 0.02
    wrong = logits.softmax(dim=-1).gather(-1, index) if is_normalised else weights / total
    return tuple(wrong.to(weights.dtype) if output is weights else output for output in outputs)


def scale_output(forward: Forward, factor: float) -> Any:
    return forward() * factor


WRAPPERS: dict[str, Callable[[Forward, float], Any]] = {
    "wrong-scoring": wrong_scoring,
    "renormalise": flip_renormalisation,
    "router-bf16": round_logits,
    "double-shared": scale_output,
    "shared-weight": scale_output,
}
