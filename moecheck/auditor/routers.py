"""The routers, in fp32, and which other choices a router's precision explains."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.auditor.functions import rms_normed, soft_capped
from moecheck.auditor.matmul import full_precision

# A sum of thousands of products in fp32, in any order, is within this share of its terms' size.
FP32_SUM_ERROR = 1e-5
MIN_SCORE = 1e-30
# In epsilons of a logit's terms. A norm before the router rounds each of them three or four times: 7 sigmas of that.
TERMS_ERROR, NORMED_TERMS_ERROR = 0.5, 3.0
TABLE_BIAS = 1e4  # more than any score
HASHED_COLUMNS, HASH_PRIME = 16, 1_000_003


@dataclass(frozen=True)
class Router:
    """Top-k then softmax is `softmax` with `renormalize`. A user's kernel sees this as `experts.router`."""

    weight: Tensor  # [E, H]
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None  # [E], added to the scores for the choice alone
    groups: int = 1
    top_groups: int = 1
    group_top_k: int = 2  # a group's score is the sum of its best so many
    scale: float = 1.0
    logit_bias: Tensor | None = None  # [E]
    dtype: torch.dtype = torch.float32  # the precision that the model states for logits and scores
    coarser_logits: torch.dtype | None = None  # if the engine rounds the logits, and nothing after them
    # What only one model or two have. MoeSpec and TensorNames explain these.
    chooses_by_logits: bool = False
    logit_cap: float | None = None
    jitter: float | None = None
    norm_weight: Tensor | None = None
    norm_eps: float = 0.0
    expert_scales: Tensor | None = None
    token_table: Tensor | None = None

    @property
    def is_common(self) -> bool:
        """Whether the fields that a user's kernel is told of say all."""
        rare = (self.logit_cap, self.jitter, self.norm_weight, self.expert_scales, self.token_table)
        biases_logits = self.chooses_by_logits and self.bias is not None
        return self.scoring != "sqrtsoftplus" and not biases_logits and all(field is None for field in rare)

    @property
    def logits_dtype(self) -> torch.dtype:
        return self.coarser_logits or self.dtype

    @full_precision()
    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self._inputs(hidden_states) @ self.weight.float().T
        return logits if self.logit_bias is None else logits + self.logit_bias.float()

    def token_ids(self, hidden_states: Tensor) -> Tensor | None:
        """[T], if it routes by them. The audit's rows have no tokens, so each gets one that follows from its values."""
        if self.token_table is None:
            return None
        tokens = self._usable_tokens
        bits = hidden_states[:, :HASHED_COLUMNS].float().contiguous().view(torch.int32).long().to(tokens.device)
        factors = torch.arange(1, bits.shape[1] + 1, device=bits.device)
        return tokens[(bits * factors).sum(dim=1) % HASH_PRIME % len(tokens)]

    def has_distinct_experts(self) -> Tensor:
        """[vocabulary]: the tokens whose row of the table names K different experts."""
        assert self.token_table is not None
        ids = self.token_table.sort().values
        return (ids.diff() != 0).all(dim=1) & (ids[:, 0] >= 0) & (ids[:, -1] < len(self.weight))

    def for_rows(self, hidden_states: Tensor) -> "Router":
        """One whose choice, for these rows alone, follows from their logits."""
        token_ids = self.token_ids(hidden_states)
        return self if token_ids is None else self.for_tokens(token_ids)

    def for_tokens(self, token_ids: Tensor) -> "Router":
        """A bias for each row, [T, E], puts its token's experts first."""
        assert self.token_table is not None
        bias = torch.zeros(len(token_ids), len(self.weight), device=token_ids.device)
        ids = self.token_table[token_ids].long().clamp(0, len(self.weight) - 1)
        return replace(self, bias=bias.scatter(1, ids, TABLE_BIAS), token_table=None)

    def route(self, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        """topk_ids and topk_weights, [T, K]."""
        choice = self._biased(router_logits.float() if self.chooses_by_logits else self._scores(router_logits))
        best_groups = self._group_scores(choice).topk(self.top_groups).indices
        is_kept = torch.zeros_like(choice[:, : self.groups], dtype=torch.bool).scatter(1, best_groups, True)
        topk_ids = choice.masked_fill(~self._by_expert(is_kept), -torch.inf).topk(self.top_k).indices
        return topk_ids, self.weights(router_logits, topk_ids)

    def weights(self, router_logits: Tensor, topk_ids: Tensor) -> Tensor:
        scores = self._scores(router_logits)
        weights = scores.gather(1, topk_ids)
        if self.renormalize and self.jitter is not None:
            is_rival = self._mixer_margins(router_logits, topk_ids) >= 0
            weights = weights / (scores[:, None] * is_rival).sum(dim=2).clamp(min=MIN_SCORE)
        elif self.renormalize:
            weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=MIN_SCORE)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales.float()[topk_ids]
        return weights * self.scale

    def has_steady_weights(self, router_logits: Tensor, error: Tensor, topk_ids: Tensor) -> Tensor:
        """[T]: false where logits within `error` make a weight jump, as only the sparse mixer's do."""
        if self.jitter is None:
            return topk_ids.new_ones(len(topk_ids), dtype=torch.bool)
        logits, doubt = router_logits.float(), error.gather(1, topk_ids)[:, :, None] + error[:, None]
        may_swap = (logits.gather(1, topk_ids)[:, :, None] - logits[:, None]).abs() <= doubt
        may_cross = self._mixer_margins(router_logits, topk_ids).abs() <= doubt
        is_other = torch.arange(logits.shape[1], device=logits.device) != topk_ids[:, :, None]
        return ~((may_swap | may_cross) & is_other).flatten(1).any(dim=1)

    @full_precision()
    def logit_error(self, hidden_states: Tensor) -> Tensor:
        """[T, E]: how far the stated precision can move each logit."""
        terms = (self._inputs(hidden_states).square() @ self.weight.float().square().T).sqrt()
        share = max(torch.finfo(self.logits_dtype).eps, FP32_SUM_ERROR)
        terms_error = TERMS_ERROR if self.norm_weight is None else NORMED_TERMS_ERROR
        return share * (self.logits(hidden_states).abs() + terms_error * terms)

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
        is_steady = self.has_steady_weights(router_logits, error, topk_ids)
        return is_ahead & is_steady & surely_kept.gather(1, decisive_ids).all(dim=1)

    @cached_property
    def _usable_tokens(self) -> Tensor:
        return self.has_distinct_experts().nonzero()[:, 0]

    def _inputs(self, hidden_states: Tensor) -> Tensor:
        if self.norm_weight is None:
            return hidden_states.float()
        return rms_normed(hidden_states, self.norm_eps) * self.norm_weight.float() / hidden_states.shape[1] ** 0.5

    def _scores(self, router_logits: Tensor) -> Tensor:
        logits = soft_capped(router_logits.float(), self.logit_cap)
        if self.scoring == "sqrtsoftplus":
            return F.softplus(logits).sqrt()
        return logits.softmax(dim=1) if self.scoring == "softmax" else logits.sigmoid()

    def _slopes(self, router_logits: Tensor, scores: Tensor) -> Tensor:
        """Of each score, by its logit."""
        if self.scoring == "sqrtsoftplus":
            return router_logits.float().sigmoid() / (2 * scores).clamp(min=MIN_SCORE)
        return scores if self.scoring == "softmax" else scores * (1 - scores)

    def _mixer_margins(self, router_logits: Tensor, topk_ids: Tensor) -> Tensor:
        """[T, K, E]: from 0 up for the experts that are nearly as good as a chosen one, and no better."""
        assert self.jitter is not None
        logits = router_logits.float()[:, None]
        chosen = router_logits.float().gather(1, topk_ids)[:, :, None]
        margins = 2 * self.jitter * torch.maximum(logits.abs(), chosen) - (chosen - logits)
        return margins.masked_fill(logits > chosen, -torch.inf)

    def _biased(self, scores: Tensor) -> Tensor:
        return scores if self.bias is None else scores + self.bias.float()

    def _bounds(self, router_logits: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most that each biased score could be."""
        if self.chooses_by_logits:
            choice = self._biased(router_logits.float())
            margin = error + 1e-6 * choice.abs()
            return choice - margin, choice + margin
        scores = self._scores(router_logits)
        slope = self._slopes(router_logits, scores)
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
