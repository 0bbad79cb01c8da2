"""What a trace keeps of each layer's rows: its claims, and the maps of its errors."""

import torch
from torch import Tensor

from moecheck.auditor.coverage import Part
from moecheck.auditor.report import NO_LAYER
from moecheck.tracer.judge import Judged
from moecheck.tracer.report import ErrorMap, TraceClaim

FIRST_COLUMN = 16  # positions. Each further one ends at twice the last one's end
MAX_SHOWN = 1e6  # JSON has no infinity


def empty_map(positions: Tensor) -> ErrorMap:
    doublings = (int(positions.max()) // FIRST_COLUMN).bit_length()
    return ErrorMap([0, *(FIRST_COLUMN * 2**power for power in range(doublings))])


def add_to_claim(claim: TraceClaim, judged: Judged, smallest_factor: float | None) -> None:
    passing = judged.errors.where(judged.is_judged & ~judged.wrong, 0)
    claim.rows += int(judged.is_judged.sum())
    claim.worst_error = max(claim.worst_error, float(passing.max()))
    claim.row_limits.append(judged.typical_limit)
    if smallest_factor:
        claim.smallest_factors.append(min(smallest_factor, MAX_SHOWN))


def map_positions(error_map: ErrorMap, part: Part, number: int, judged: Judged, positions: Tensor) -> None:
    """A row is at 1 or more only if it is wrong."""
    columns = torch.bucketize(positions, torch.tensor(error_map.first_positions), right=True) - 1
    in_limits = (judged.errors / judged.limits).nan_to_num(0)
    in_limits = torch.where(judged.wrong, in_limits.clamp(1, MAX_SHOWN), in_limits.clamp(max=0.99))
    by_column = (in_limits[judged.is_judged & (columns == index)] for index in range(len(error_map.first_positions)))
    error_map.by_position[_site_name(part, number)] = [float(each.max()) if len(each) else None for each in by_column]


def map_experts(error_map: ErrorMap, number: int, judged: Judged, topk_ids: Tensor, expert_count: int) -> None:
    by_expert = (judged.errors[judged.is_judged & (topk_ids == expert).any(dim=1)] for expert in range(expert_count))
    medians = [float(errors.median().clamp(max=MAX_SHOWN)) if len(errors) else None for errors in by_expert]
    error_map.by_expert[str(number)] = medians


def _site_name(part: Part, number: int) -> str:
    if number == NO_LAYER:
        return "head" if part == "head" else "up to the final norm"
    return f"layer {number}, {'MoE block' if part == 'block' else 'up to the block'}"
