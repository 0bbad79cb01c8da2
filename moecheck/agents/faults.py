"""Faults in a running server, for --inject. Each is made in place, so that captured graphs meet it, and then undone."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from .model import Layer, Unsupported
from .wire import Tensors

LAST_MODULES = {"attention": r"(attn|attention)\.(o_proj|out_proj)", "norm": "post_attention_layernorm"}
FACTORS_OF_A_MATRIX = ("weight_scale_inv", "weight_scale_2", "weight_scale", "weight")  # the first that it has


@contextmanager
def changed(tensors: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    originals = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        _assign(tensors, [change(tensor.detach()) for tensor in tensors])
        yield
    finally:
        _assign(tensors, originals)


def scaled(tensors: Sequence[Tensor], factor: float) -> AbstractContextManager[None]:
    def scale(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.float() * factor
        # The MX formats store a scale's exponent.
        return tensor + round(math.log2(factor)) if factor > 0 else torch.zeros_like(tensor)

    return changed(tensors, scale)


@contextmanager
def scaled_in_graphs(layer: Layer, tensors: Sequence[Tensor], factor: float) -> Iterator[None]:
    """A replay runs no Python, so it alone misses the repair that is made around each call."""
    right = [tensor.detach().clone() for tensor in tensors]
    with scaled(tensors, factor):
        wrong = [tensor.detach().clone() for tensor in tensors]

        def repaired(_: Tensors, run: Callable[[], Tensor]) -> Tensor:
            _assign(tensors, right)
            try:
                return run()
            finally:
                _assign(tensors, wrong)

        with layer.intercepted(repaired):
            yield


def shifted_rope(model: torch.nn.Module, position: int) -> AbstractContextManager[None]:
    """From there on, each position gets the angles of the one before."""
    tables = {id(table): table for name, table in model.named_buffers() if name.endswith("cos_sin_cache")}
    if not tables:
        raise Unsupported("has no table of rotary angles")
    return changed([table[position - 1 :] for table in tables.values()], lambda rows: torch.cat([rows[:1], rows[:-1]]))


def clear(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        _assign([tensor], [tensor.new_zeros(())])


def scaled_output(module: torch.nn.Module, factor: float) -> AbstractContextManager[Any]:
    """Of a matrix or a norm."""
    parts = (getattr(module, name, None) for name in FACTORS_OF_A_MATRIX)
    weight, bias = next(part for part in parts if part is not None), getattr(module, "bias", None)
    if not weight.numel():  # vLLM's kernels for a CPU keep a packed copy, and replay no graphs
        return module.register_forward_hook(lambda _, given, output: (output[0] * factor, *output[1:]))
    return scaled([weight] if bias is None else [weight, bias], factor)


def in_layer(model: torch.nn.Module, layer: int, ending: str) -> list[Any]:
    return [module for name, module in model.named_modules() if re.search(rf"\.{layer}\..*{ending}$", name)]


@torch.inference_mode()
def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
