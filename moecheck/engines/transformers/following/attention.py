"""A model's own attention on a few queries at a time, so that no matrix of all queries and keys is ever held."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "moecheck_in_chunks"
MAX_SCORES = 2**25
MAX_QUERIES = 512


class Rounding(NamedTuple):
    of_cache: Callable[[Tensor], Tensor]  # keys and values
    of_others: Callable[[Tensor], Tensor]  # queries, and the output


ROUNDING: ContextVar[Rounding | None] = ContextVar("rounding", default=None)


def use_in(model: Any) -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _lazy_mask)
    model.config.get_text_config()._attn_implementation = NAME
    for module in model.modules():
        module.moecheck_has_sdpa = model._supports_sdpa


def _lazy_mask(mask_function: Callable[..., Tensor], use_vmap: bool = False, **_: Any) -> Callable[..., Tensor]:
    return partial(sdpa_mask, mask_function=mask_function, use_vmap=use_vmap, allow_is_causal_skip=False)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Callable[..., Tensor], **others: Any
) -> tuple[Tensor, None]:
    """Queries are [B, heads, T, width]."""
    if rounding := ROUNDING.get():
        query, key, value = rounding.of_others(query), rounding.of_cache(key), rounding.of_cache(value)
    attend = sys.modules[type(module).__module__].eager_attention_forward
    if module.moecheck_has_sdpa and others.get("softcap") is None and others.get("s_aux") is None:
        attend = sdpa_attention_forward
    batch, heads, length, _ = query.shape
    at_once = max(1, min(MAX_QUERIES, MAX_SCORES // (batch * heads * length)))
    outputs = []
    for start in range(0, length, at_once):
        end = min(start + at_once, length)
        sees = attention_mask(batch_size=batch, q_length=end - start, kv_length=end, q_offset=start, device=key.device)
        mask = torch.where(sees, 0.0, torch.finfo(query.dtype).min)
        outputs.append(attend(module, query[:, :, start:end], key[:, :, :end], value[:, :, :end], mask, **others)[0])
    output = torch.cat(outputs, dim=1)
    return rounding.of_others(output) if rounding else output, None
