"""One fixed batch through transformers' `generate`, with the architecture's own attention and cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from moecheck.engines.protocol import Generation, Logprobs
from moecheck.engines.transformers.decoding.state import DecodeState, likeliest_tokens
from moecheck.engines.transformers.scoring import reduce_logits


def decode_plainly(model: Any, replies: Sequence[DecodeState], top_k: int) -> list[Generation]:
    """A finished row stays in the batch, so that the kernel sees one token count throughout."""
    prompts = [reply.request.prompt for reply in replies]
    width = max(map(len, prompts))
    ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    steps: list[Logprobs] = []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        rows = zip(replies, logits, likeliest_tokens(logits), strict=True)
        tokens = [top[0] if reply.finish else reply.advance(row, *top) for reply, row, top in rows]
        chosen = torch.tensor(tokens, device=logits.device)
        steps.append(reduce_logits(logits, chosen, top_k))
        return torch.zeros_like(logits).scatter_(1, chosen[:, None], 1.0)

    def all_finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((len(ids),), all(reply.finish for reply in replies), device=ids.device)

    model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=max(reply.request.max_tokens for reply in replies),
        do_sample=False,
        use_cache=True,
        logits_processor=LogitsProcessorList([choose]),
        stopping_criteria=StoppingCriteriaList([all_finished]),
    )
    return [
        reply.generation(Logprobs.join([step[row : row + 1] for step in steps[: len(reply.tokens)]]))
        for row, reply in enumerate(replies)
    ]
