"""Which rank a fault of the experts lies on. Their outputs are added, so every rank's copy shows it alike."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moecheck.auditor.calls import MAX_CALL, CallMaker, as_routed
from moecheck.auditor.model import Expert, Matrix
from moecheck.auditor.placement import Placement
from moecheck.auditor.report import Deviation
from moecheck.auditor.settling import lone_experts
from moecheck.auditor.tolerance import Case
from moecheck.auditor.trial import Bench, Trial
from moecheck.causes import Cause

ROWS_FOR_THE_MAP = 8  # of each expert
MAX_FROM_WHOLE = 0.15  # of the number of times that an expert counts
MAX_LEFT_BY_MAP = 0.35  # of a typical expert's output; 4-bit activations leave 0.2
ROWS_FOR_SHARDS = 256
SHARD_CONTRAST = 4  # a wrong shard's factor is off by this much more than a right one's
MAX_LEFT_BY_SHARDS, NOISE_FACTOR = 0.5, 2  # of the error, or of the rounding, if factors are to explain it


def wrong_expert_map(bench: Bench, maker: CallMaker, trial: Trial) -> Deviation | None:
    """Under a wrong map, one expert's rows get the whole outputs of others, or none."""
    placement = bench.layer.placement()
    if not (placement and placement.is_expert_parallel) or trial.contract_violation:
        return None
    if (counts := _experts_that_answer(bench, maker)) is None:
        return None
    identity = torch.eye(len(counts), device=counts.device)
    asked, answering = (part.tolist() for part in (counts * (1 - identity)).nonzero(as_tuple=True))
    if not asked:
        return None
    experts = (counts != identity).any(dim=1).nonzero()[:, 0].tolist()
    detail = f"expert {answering[0]} runs on the rows of expert {asked[0]}"
    # An expert's weights may also lie in another rank's slot. So a rank that fails to answer for its own comes first.
    silent = (counts.diagonal() == 0).nonzero()[:, 0].tolist()
    ranks = _if_not_all(placement, placement.ranks_of(silent or answering), trial)
    deviation = Deviation(bench.layer.spec.number, "kernel", Cause.WRONG_EXPERT_MAP, detail, experts=experts)
    return replace(_with_its_replica(placement, deviation), ranks=ranks)


def with_its_ranks(bench: Bench, trial: Trial, deviation: Deviation) -> Deviation:
    placement = bench.layer.placement()
    if placement is None or trial.contract_violation:
        return deviation
    ranks = placement.ranks_of(deviation.experts) or set(placement.shards)
    deviation = _with_its_replica(placement, deviation)
    if bench.layer.spec.shards > 1:
        shards, deviation = _by_shard(bench, trial, deviation)
        ranks = {rank for rank in ranks if placement.shards[rank] in shards} or ranks
    return replace(deviation, ranks=_if_not_all(placement, ranks, trial))


def _with_its_replica(placement: Placement, deviation: Deviation) -> Deviation:
    if len(deviation.experts) == 1 and (count := placement.count(deviation.experts[0])) > 1:
        return _with_detail(deviation, f"in replica {placement.replica % count + 1} of its {count}")
    return deviation


def _if_not_all(placement: Placement, ranks: set[int], trial: Trial) -> list[int]:
    """Where only some ranks' copies are wrong, the fault is among those."""
    if trial.ranks:
        ranks = ranks.intersection(trial.ranks) or set(trial.ranks)
    return sorted(ranks) if len(ranks) < len(placement.shards) else []


def _experts_that_answer(bench: Bench, maker: CallMaker) -> Tensor | None:
    """[E, E]: how often each expert counts in the output for each. None: no whole numbers explain that."""
    spec, tolerance = bench.layer.spec, bench.tolerance
    experts = torch.arange(spec.expert_count, device=spec.device)
    rows = maker.draw(ROWS_FOR_THE_MAP).call.hidden_states.repeat_interleave(len(experts), dim=0)
    rows_of_experts = tolerance.rows(*as_routed(lone_experts(bench.layer, rows, experts), maker.stored))
    case = Case(rows_of_experts, torch.arange(len(rows), device=spec.device))
    trial = bench.run_in_calls(case, min(len(case), MAX_CALL, bench.max_tokens or MAX_CALL))
    if trial.contract_violation or not trial.output.isfinite().all():
        return None

    def by_expert(output: Tensor) -> Tensor:
        """[rows x H, E]"""
        return (output * tolerance.metric.column_weights).unflatten(0, (-1, len(experts))).mT.flatten(0, 1)

    expected, output = by_expert(case.expected), by_expert(trial.output)
    counts = _least_squares(expected, output)
    left = (output - expected @ counts.round()).norm(dim=0) / expected.norm(dim=0).median()
    if (counts - counts.round()).abs().max() < MAX_FROM_WHOLE and left.max() < MAX_LEFT_BY_MAP:
        return counts.round().T
    return None


def _by_shard(bench: Bench, trial: Trial, deviation: Deviation) -> tuple[list[int], Deviation]:
    """The shards whose parts of the output are off, unless all are; and their factor, if that explains the error."""
    tolerance, count = bench.tolerance, bench.layer.spec.shards
    is_wrong = trial.wrong & trial.output.isfinite().all(dim=1)
    if deviation.experts:
        is_wrong &= torch.isin(trial.case.lead_experts, trial.case.picks.new_tensor(deviation.experts))
    if not len(rows := is_wrong.nonzero()[:ROWS_FOR_SHARDS, 0]):
        return [], deviation
    case, weights = trial.case[rows], tolerance.metric.column_weights / trial.case.size[rows, None]
    oracles = (tolerance.oracle.with_experts(partial(_one_shard, shard, count)) for shard in range(count))
    parts = torch.stack([(oracle(case.call)[0] * weights).flatten() for oracle in oracles], dim=1)
    error = ((trial.output[rows] - case.expected) * weights).reshape(-1, 1)
    offsets = _least_squares(parts, error)[:, 0]
    largest = offsets.abs().max()
    is_off, is_right = offsets.abs() > largest / 2, offsets.abs() < largest / SHARD_CONTRAST
    if is_off.all() or not (is_off | is_right).all() or largest < 2 * tolerance.floors.gain:
        return [], deviation
    left, before = (part.view(len(rows), -1).norm(dim=1).median() for part in (error[:, 0] - parts @ offsets, error))
    if left < max(MAX_LEFT_BY_SHARDS * before, NOISE_FACTOR * tolerance.fit.noise):
        factor = 1 + float(offsets[is_off].mean())
        deviation = replace(deviation, cause=Cause.SCALED, factor=factor, detail="", error=abs(factor - 1))
        if abs(factor) < MAX_FROM_WHOLE:
            deviation = replace(deviation, cause=Cause.EXPERT_DEAD, factor=None)
    return is_off.nonzero()[:, 0].tolist(), _with_detail(deviation, "in that shard of its width alone")


def _one_shard(shard: int, count: int, first: Matrix, down: Matrix) -> Expert:
    """The first shard has the bias."""
    owners = torch.arange(down.weight.shape[1], device=down.weight.device) * count // down.weight.shape[1]
    return first, replace(down, weight=down.weight * (owners == shard), bias=None if shard else down.bias)


def _least_squares(parts: Tensor, targets: Tensor) -> Tensor:
    products = [(parts.T @ each).nan_to_num(0, 0, 0).cpu().double() for each in (parts, targets)]
    return torch.linalg.lstsq(*products).solution.float().to(parts.device)


def _with_detail(deviation: Deviation, detail: str) -> Deviation:
    return replace(deviation, detail=", ".join(filter(None, [deviation.detail, detail])))
