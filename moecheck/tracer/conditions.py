"""When a fault shows: the fewest facts that set its wrong rows apart from the right ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations

import torch
from torch import Tensor

from moecheck.auditor.report import short_ranges
from moecheck.tracer.judge import Population
from moecheck.tracer.recording import RowFacts

MIN_SHARE_COVERED = 0.95  # of the wrong rows
MAX_RATE_OUTSIDE = 0.1  # of the rate of wrong rows inside
MAX_CONDITIONS = 3
# What a condition must gain in log-likelihood, since one of many that were tried fits by chance.
COST_OF_FLAG, COST_OF_THRESHOLD, COST_OF_MEMBER = 8.0, 14.0, 5.0
STRAY_SHARES = (0.0, 0.01, 0.04)  # of the wrong rows, that a threshold may leave out


@dataclass(frozen=True)
class Condition:
    description: str  # goes on from "only"
    holds: Tensor  # [N]
    cost: float = COST_OF_FLAG
    token_counts: list[int] = field(default_factory=list)
    experts: list[int] = field(default_factory=list)
    fact: str = ""  # that it bounds. One condition on each is enough


def separating(facts: RowFacts, wrong: Tensor, judged: Tensor, others: Sequence[Condition] = ()) -> list[Condition]:
    """`wrong` and `judged` count each row's layers. Empty: nothing sets the wrong rows apart."""
    wrong, judged = wrong.double(), judged.double()
    is_later = facts.position > 0
    if wrong[is_later].sum() > wrong.sum() / 2:  # a first row's huge activations hide most faults
        wrong, judged = wrong * is_later, judged * is_later
    candidates = [*others, *_flags(facts), *_thresholds(facts, wrong > 0)]
    covering = [each for each in candidates if wrong[each.holds].sum() >= MIN_SHARE_COVERED * wrong.sum()]
    narrowing = [each for each in covering if judged[~each.holds].any()]
    choices = (choice for count in range(MAX_CONDITIONS + 1) for choice in combinations(narrowing, count))
    return list(max(choices, key=lambda choice: _score(choice, wrong, judged)))


def of_experts(topk_ids: Tensor, wrong: Tensor, judged: Tensor, expert_count: int) -> list[Condition]:
    """The experts whose rows are most often wrong, until they cover the wrong rows."""
    uses = torch.zeros(len(topk_ids), expert_count, dtype=torch.bool).scatter(1, topk_ids, True)
    holds, experts = torch.zeros_like(wrong), []
    while (wrong & holds).sum() < MIN_SHARE_COVERED * wrong.sum():
        # An expert with few rows must not win by one of them.
        rates = uses[wrong & ~holds].sum(dim=0) / (uses[judged & ~holds].sum(dim=0) + 4)
        experts.append(int(rates.argmax()))
        holds = holds | uses[:, experts[-1]]
    for expert in list(experts):  # one may have come in only since its tokens use another too
        others = uses[:, [other for other in experts if other != expert]].any(dim=1)
        if (wrong & others).sum() >= MIN_SHARE_COVERED * wrong.sum():
            experts.remove(expert)
            holds = others
    return [Condition("", holds, COST_OF_FLAG + COST_OF_MEMBER * len(experts), experts=sorted(experts))]


def population(facts: RowFacts) -> Population:
    is_graph, is_first = facts.graph_size > 0, facts.position == 0
    keys = (
        2 * is_graph + facts.is_decode,
        2 * facts.step_tokens + facts.is_decode,
        2 * (facts.position + 1).log2().long() + facts.is_decode,
        facts.step * 8 // (facts.step.max() + 1),
    )
    masks = [condition.holds for condition in _flags(facts)] + [key == value for key in keys for value in key.unique()]
    return Population([(mask & ~is_first).nonzero()[:, 0] for mask in (~is_first, *masks)], is_first)


def _flags(facts: RowFacts) -> Iterator[Condition]:
    """Of two that hold for the same rows, the first is named."""
    yield Condition("in decode steps", facts.is_decode & ~facts.is_mixed)
    yield Condition("while decoding", facts.is_decode)
    yield Condition("in prefill", ~facts.is_decode)
    yield Condition("in replayed graphs", facts.graph_size > 0)
    yield Condition("in eager steps", facts.graph_size == 0)
    yield Condition("when the step is padded", facts.graph_size > facts.step_tokens)
    yield Condition("when prefill and decode share a step", facts.is_mixed)
    yield Condition("when the step has several requests", facts.step_requests > 1)
    yield Condition("after a cached prefix", facts.is_cached)
    yield Condition("past a prompt's first chunk", facts.is_later_chunk)
    yield Condition("with an earlier step's KV cache", facts.is_decode | facts.is_cached | facts.is_later_chunk)
    for replica in facts.replica.unique().tolist():
        yield Condition(f"on data-parallel rank {replica}", facts.replica == replica)


def _thresholds(facts: RowFacts, is_wrong: Tensor) -> Iterator[Condition]:
    def lower_bounds(fact: str, values: Tensor, description: str, cost: float = COST_OF_THRESHOLD) -> list[Condition]:
        ordered = values[is_wrong].sort().values
        bounds = sorted({int(ordered[int(share * len(ordered))]) for share in STRAY_SHARES})
        return [Condition(description.format(abs(bound)), values >= bound, cost, fact=fact) for bound in bounds]

    yield from lower_bounds("position", facts.position, "from position {:,}")
    first, last = (int(end) for end in facts.position[is_wrong].aminmax())
    description = f"from position {first:,} to {last:,}" if first < last else f"at position {first:,}"
    holds = (facts.position >= first) & (facts.position <= last)
    yield Condition(description, holds, COST_OF_THRESHOLD + COST_OF_MEMBER, fact="position")
    sizes = facts.step_tokens[is_wrong].unique()
    description = f"at {short_ranges(sizes.tolist())} {'token' if sizes.tolist() == [1] else 'tokens'} a step"
    cost = COST_OF_FLAG + COST_OF_MEMBER * len(sizes)
    yield Condition(description, torch.isin(facts.step_tokens, sizes), cost, token_counts=sizes.tolist(), fact="size")
    yield from lower_bounds("size", facts.step_tokens, "at {:,} tokens a step or more")
    yield from lower_bounds("size", -facts.step_tokens, "at {:,} tokens a step or fewer")
    yield from lower_bounds("step", facts.step, "from the server's step {:,} on", 2 * COST_OF_THRESHOLD)


def _score(conditions: Sequence[Condition], wrong: Tensor, judged: Tensor) -> float:
    """The likelihood of the wrong rows, with one rate where the conditions hold and another elsewhere."""
    total_wrong, total = float(wrong.sum()), float(judged.sum())
    bounded = [condition.fact for condition in conditions if condition.fact]
    if len(set(bounded)) < len(bounded):
        return -math.inf
    if not conditions:
        return _log_likelihood(total_wrong, total)
    holds = reduce(torch.logical_and, (condition.holds for condition in conditions))
    wrong_inside, inside = float(wrong[holds].sum()), float(judged[holds].sum())
    wrong_outside, outside = total_wrong - wrong_inside, total - inside
    if wrong_inside < MIN_SHARE_COVERED * total_wrong:
        return -math.inf
    if wrong_outside * inside > MAX_RATE_OUTSIDE * wrong_inside * outside:
        return -math.inf
    # A row that is wrong in many layers is one observation.
    layers = float(judged.max())
    cost = layers * sum(condition.cost for condition in conditions)
    return _log_likelihood(wrong_inside, inside) + _log_likelihood(wrong_outside, outside) - cost


def _log_likelihood(wrong: float, count: float) -> float:
    return sum(part * math.log(part / count) for part in (wrong, count - wrong) if part > 0)
