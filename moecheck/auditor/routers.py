"""The common routers, in fp32, and which other choices a router's precision explains."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from moecheck.auditor.matmul import full_precision

# A sum of thousands of products in fp32, in any order, is within this share of its terms' size.
FP32_SUM_ERROR = 1e-5
MIN_SCORE = 1e-30


@dataclass(frozen=True)
class Router:
    """Top-k then softmax is `softmax` with `renormalize`. A user's kernel sees this as `experts.router`."""

    weight: Tensor  # [E, H]
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None  # [E], added to the scores for the choice alone
    groups: int = 1
    top_groups: int = 1
    group_top_k: int = 2  # a group's score is the sum of its best so many
    scale: float = 1.0
    logit_bias: Tensor | None = None  # [E]
    dtype: torch.dtype = torch.float32  # the precision that the model states for logits and scores
    coarser_logits: torch.dtype | None = None  # if the engine rounds the logits, and nothing after them

    @property
    def logits_dtype(self) -> torch.dtype:
        return self.coarser_logits or self.dtype

    @full_precision()
    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = hidden_states.float() @ self.weight.float().T
        return logits if self.logit_bias is None else logits + self.logit_bias.float()

    def route(self, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        """topk_ids and topk_weights, [T, K]."""
        choice = self._biased(self._scores(router_logits))
        best_groups = self._group_scores(choice).topk(self.top_groups).indices
        is_kept = torch.zeros_like(choice[:, : self.groups], dtype=torch.bool).scatter(1, best_groups, True)
        topk_ids = choice.masked_fill(~self._by_expert(is_kept), -torch.inf).topk(self.top_k).indices
        return topk_ids, self.weights(router_logits, topk_ids)

    def weights(self, router_logits: Tensor, topk_ids: Tensor) -> Tensor:
        weights = self._scores(router_logits).gather(1, topk_ids)
        if self.renormalize:
            weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=MIN_SCORE)
        return weights * self.scale

    @full_precision()
    def logit_error(self, hidden_states: Tensor) -> Tensor:
        """[T, E]: how far the stated precision can move each logit."""
        terms = (hidden_states.float().square() @ self.weight.float().square().T).sqrt()
        share = max(torch.finfo(self.logits_dtype).eps, FP32_SUM_ERROR)
        return share * (self.logits(hidden_states).abs() + terms / 2)

    def could_choose(self, router_logits: Tensor, error: Tensor, topk_ids: Tensor) -> Tensor:
        """[T]: whether some logits within `error` of these lead to these experts."""
        low, high = self._bounds(router_logits, error)
        chosen = torch.zeros_like(low, dtype=torch.bool).scatter(1, topk_ids, True)
        surely_kept, maybe_kept = self._kept_groups(low, high)
        used = chosen.unflatten(1, (self.groups, -1)).any(dim=2)
        kept = used | surely_kept
        groups_fit = (maybe_kept | ~used).all(dim=1) & (kept.sum(dim=1) <= self.top_groups)
        best_rival = low.masked_fill(chosen | ~self._by_expert(kept), -torch.inf).amax(dim=1)
        is_distinct = chosen.sum(dim=1) == self.top_k
        return is_distinct & groups_fit & (high.gather(1, topk_ids).amin(dim=1) >= best_rival)

    def must_choose(self, router_logits: Tensor, error: Tensor, topk_ids: Tensor, decisive_ids: Tensor) -> Tensor:
        """[T]: whether all logits within `error` of these lead to `decisive_ids`, which are some of `topk_ids`."""
        low, high = self._bounds(router_logits, error)
        surely_kept, maybe_kept = map(self._by_expert, self._kept_groups(low, high))
        best_rival = high.masked_fill(~maybe_kept, -torch.inf).scatter(1, topk_ids, -torch.inf).amax(dim=1)
        is_ahead = low.gather(1, decisive_ids).amin(dim=1) > best_rival
        return is_ahead & surely_kept.gather(1, decisive_ids).all(dim=1)

    def _scores(self, router_logits: Tensor) -> Tensor:
        return router_logits.float().softmax(dim=1) if self.scoring == "softmax" else router_logits.float().sigmoid()

    def _biased(self, scores: Tensor) -> Tensor:
        return scores if self.bias is None else scores + self.bias.float()

    def _bounds(self, router_logits: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most that each biased score could be."""
        scores = self._scores(router_logits)
        slope = scores * (1 - scores) if self.scoring == "sigmoid" else scores
        if self.scoring == "softmax" and self.bias is not None:  # without a bias, the sum's error moves all alike
            error = error + error.amax(dim=1, keepdim=True)
        size = scores if self.bias is None else scores + self.bias.float().abs()
        margin = slope * error.expm1() + max(torch.finfo(self.dtype).eps, 1e-6) * size + MIN_SCORE
        return self._biased(scores - margin), self._biased(scores + margin)

    def _group_scores(self, choice: Tensor) -> Tensor:
        grouped = choice.unflatten(1, (self.groups, -1))
        return grouped.topk(min(self.group_top_k, grouped.shape[2])).values.sum(dim=2)

    def _kept_groups(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """[T, groups] twice: those that are among the best whatever the rounding, and those that may be."""
        low, high = self._group_scores(low), self._group_scores(high)
        may_beat_it = (high[:, None, :] >= low[:, :, None]).sum(dim=2) - 1
        surely_beat_it = (low[:, None, :] > high[:, :, None]).sum(dim=2)
        return may_beat_it < self.top_groups, surely_beat_it < self.top_groups

    def _by_expert(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(len(self.weight) // self.groups, dim=1)
