"""Attention's projections and the head through oneDNN. On an AMD EPYC that can halve their time.

Nothing in an MoE block is touched, since that is what is under test.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moecheck.agents.model import patched


def linears_for_onednn(model: Any) -> list[nn.Linear]:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return []
    attention = [module for name, module in model.named_modules() if ".self_attn." in name]
    return [module for module in (*attention, model.get_output_embeddings()) if _is_plain_fp32(module)]


@contextmanager
def through_onednn(linears: Sequence[nn.Linear]) -> Iterator[None]:
    """Their hooks still run."""
    with ExitStack() as stack:
        for linear in linears:
            stack.enter_context(patched(linear, "forward", partial(_forward, linear)))
        yield


def _is_plain_fp32(module: nn.Module) -> bool:
    """A quantizer or a rank may have put its own class, `forward` or kind of tensor there."""
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter and module.weight.is_cpu and module.weight.dtype == torch.float32


def _forward(linear: nn.Linear, rows: Tensor) -> Tensor:
    """The operator that torch.compile uses. Unlike `to_mkldnn`, it copies neither input nor output."""
    return torch.ops.mkldnn._linear_pointwise(rows, linear.weight, linear.bias, "none", [], "")
