"""Greedy generation with drafted tokens, through transformers' own assisted generation."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, modeling_layers

from moecheck.engines.protocol import Speculated
from moecheck.engines.transformers.decoding.state import DecodeState
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError

# Fixed, since acceptance lengths are compared between runs. An MTP head drafts one token for each of its layers.
DRAFT_TOKENS = 4
WAY_OUT = "Use --speculative lookup, or name a draft model."


class Drafter:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._kind = deployment, deployment.target.speculative
        if self._kind == "mtp":
            _require_mtp(deployment)
        elif self._kind != "lookup":
            self._draft_source = _open_draft(deployment)

    def speculate(self, reply: DecodeState) -> Speculated:
        model, watcher = self._deployment.model, _Watcher(reply)
        prompt = torch.tensor([reply.request.prompt], device=model.device)
        with self._drafting() as drafting, model.register_forward_hook(watcher.count):
            model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=reply.request.max_tokens,
                do_sample=False,
                use_cache=True,
                streamer=watcher,
                stopping_criteria=StoppingCriteriaList([watcher.is_finished]),
                **drafting,
            )
        return Speculated(reply.generation(), watcher.steps)

    @contextmanager
    def _drafting(self) -> Iterator[dict[str, Any]]:
        try:
            if self._kind == "mtp":
                # transformers would read the head from the checkpoint again for each prompt.
                with patch.object(modeling_layers.MtpModel, "from_pretrained", return_value=self._head):
                    yield {"use_mtp": True}
            elif self._kind == "lookup":
                yield {"prompt_lookup_num_tokens": DRAFT_TOKENS}
            else:
                yield {"assistant_model": self._draft}
        except ValueError as error:
            if "assisted" not in str(error).lower():
                raise
            kind = self._deployment.source.config.model_type
            raise UsageError(f"transformers cannot speculate on {kind} ({error}). Drop --speculative.") from error

    @cached_property
    def _draft(self) -> Any:
        draft = self._draft_source.load()
        draft.generation_config.update(
            num_assistant_tokens=DRAFT_TOKENS,
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=0,
        )
        return draft

    @cached_property
    def _head(self) -> Any:
        model, source = self._deployment.model, self._deployment.source
        model.config.name_or_path = str(source.folder)  # the head's loader takes no revision
        # It finds the head by these patterns, which hold the released checkpoints' layer numbers and no others.
        model._keys_to_ignore_on_load_unexpected = {*model._keys_to_ignore_on_load_unexpected, *_head_layers(source)}
        with source.reading("MTP head"):
            last = self._deployment.layers[-1].experts.down_proj.device
            return modeling_layers.MtpModel.from_pretrained(model, device_map={"": last}).eval()


class _Watcher:
    """A streamer for `generate`, which gives it the prompt and then each step's accepted tokens."""

    def __init__(self, reply: DecodeState) -> None:
        self._reply, self._finite, self.steps = reply, True, 0

    def count(self, _model: Any, _inputs: Any, output: Any) -> None:
        self.steps += 1
        self._finite = bool(output.logits.amax(dim=-1).isfinite().all())

    def put(self, tokens: Tensor) -> None:
        if not self.steps:  # the prompt
            return
        for token in tokens.flatten().tolist():
            if not self._reply.finish:
                self._reply.append(token, self._finite)

    def end(self) -> None:
        """The reply ends by itself."""

    def is_finished(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([self._reply.finish is not None], device=ids.device)


def _head_layers(source: ModelSource) -> list[str]:
    """Some checkpoints store the head as further layers."""
    config = source.config.get_text_config()
    return [rf"layers\.{config.num_hidden_layers + depth}\." for depth in range(config.num_mtp_layers)]


def _require_mtp(deployment: Deployment) -> None:
    source, target = deployment.source, deployment.target
    config, model = source.config.get_text_config(), f"{source.name} ({source.config.model_type})"
    if not (hasattr(modeling_layers, "MtpModel") and hasattr(type(config), "num_mtp_layers")):
        raise UsageError(f"{model} cannot use --speculative mtp: transformers has no MTP for it. {WAY_OUT}")
    if source.is_quantized or max(target.tp, target.ep) > 1:
        raise UsageError(f"transformers' MTP head takes no quantized checkpoint and no ranks. {WAY_OUT}")
    head = re.compile("|".join(["mtp", *_head_layers(source)])) if config.num_mtp_layers else None
    if not (head and any(head.search(key) for key in deployment.checkpoint.stored.keys)):
        raise UsageError(f"{model} cannot use --speculative mtp: its checkpoint holds no MTP head. {WAY_OUT}")


def _open_draft(deployment: Deployment) -> ModelSource:
    source, name = deployment.source, deployment.target.speculative
    dtype = str(source.dtype).removeprefix("torch.")
    fields = {"model": name, "revision": None, "dtype": dtype, "device": str(source.device)}
    try:
        draft = ModelSource(deployment.target.model_copy(update=fields))
    except UsageError as error:
        raise UsageError(f"--speculative takes lookup, mtp or a draft model, and '{name}' is none: {error}") from error
    sizes = {part.config.get_text_config().vocab_size for part in (source, draft)}
    has_own = draft.file("tokenizer.json") is not None
    if len(sizes) > 1 or (has_own and draft.tokenizer.fingerprint != source.tokenizer.fingerprint):
        raise UsageError(f"The draft model {name} has another vocabulary than {source.name}. Name one that shares it.")
    return draft
