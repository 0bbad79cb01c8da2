"""Faults of speculation, in the object with which transformers' `generate` drafts tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor


@contextmanager
def wrong_drafts(model: Any, triggers: Callable[[int], bool]) -> Iterator[None]:
    """Each drafted token is the next one of the vocabulary. The model rejects them, so the output stays right."""
    build, vocabulary = model._get_candidate_generator, model.config.get_text_config().vocab_size

    def build_broken(**settings: Any) -> Any:
        drafter = build(**settings)
        sound = drafter.get_candidates

        def get_candidates(known: Tensor, **others: Any) -> tuple[Tensor, Any]:
            tokens, logits = sound(known, **others)
            tokens, count = tokens.clone(), known.shape[1]
            if tokens.shape[1] > count and triggers(tokens.shape[1] - count):
                tokens[:, count:] = (tokens[:, count:] + 1) % vocabulary
            return tokens, logits

        drafter.get_candidates = get_candidates
        return drafter

    with patch.object(model, "_get_candidate_generator", build_broken):
        yield
