"""Teacher-forced scoring of one batch."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moecheck.engines.protocol import Logprobs, ScoreRequest, Scores
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.trace import Tracer

POSITIONS_AT_ONCE = 128


def score_batch(model: Any, batch: Sequence[ScoreRequest], top_k: int, traced: Sequence[MoeLayer]) -> list[Scores]:
    width = max(len(request.tokens) for request in batch)
    # Padding on the right needs no mask: no real token looks that way.
    ids = torch.tensor([request.tokens + request.tokens[-1:] * (width - len(request.tokens)) for request in batch])
    ids = ids.to(model.device)
    spans = [range(row * width + r.first - 1, row * width + len(r.tokens) - 1) for row, r in enumerate(batch)]
    wanted = torch.tensor([position for span in spans for position in span], device=model.device)
    tracer = Tracer(traced, wanted)
    with tracer.recording() if traced else nullcontext():
        logits = logits_at(model, wanted, input_ids=ids)
    logprobs = reduce_logits(logits, ids.flatten()[wanted + 1], top_k)
    ends = np.cumsum([len(span) for span in spans])
    parts = [slice(end - len(span), end) for span, end in zip(spans, ends, strict=True)]
    return [Scores(logprobs[part], tracer.trace(part) if traced else None) for part in parts]


def logits_at(model: Any, positions: Tensor, **inputs: Any) -> Tensor:
    """Logits [N, V] at these positions of the flattened batch alone, with the architecture's own scaling."""

    def select(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0].flatten(0, 1)[positions.to(arguments[0].device)][None]

    with model.get_output_embeddings().register_forward_pre_hook(select):
        return model(**inputs, use_cache=False).logits[0]


def reduce_logits(logits: Tensor, chosen: Tensor, top_k: int) -> Logprobs:
    """Reduced on the device and in pieces: the whole of [N, V] is never copied."""
    parts = []
    for piece, tokens in zip(logits.split(POSITIONS_AT_ONCE), chosen.split(POSITIONS_AT_ONCE), strict=True):
        logprobs = piece.float().log_softmax(dim=-1)
        top, top_ids = logprobs.topk(min(top_k, logprobs.shape[1]))
        tensors = (top_ids.int(), top, logprobs.gather(1, tokens[:, None].to(top.device))[:, 0])
        parts.append(Logprobs(*(tensor.cpu().numpy() for tensor in tensors)))
    return Logprobs.join(parts)
