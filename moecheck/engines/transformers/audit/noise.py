"""Telling a kernel's error from what honest rounding does to the same rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.engines.transformers.audit.calls import Call
from moecheck.engines.transformers.audit.oracle import Oracle

# The least relative error of a row that counts. docs/audit.md has the healthy errors measured beside them.
ROW_FLOOR = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2.5e-2}
# Kernels that quantize activations give their products in bf16, whatever the model's dtype.
QUANTIZED_FLOOR = ROW_FLOOR[torch.bfloat16]
# Rounding has no direction, so a steady factor shows at half of the floor.
GAIN_SHARE = 0.5
NOISE_MULTIPLE = 4
DITHERINGS = 8
ROWS_AT_ONCE = 512


def relative_errors(output: Tensor, expected: Tensor, size: Tensor) -> Tensor:
    errors = (output - expected).norm(dim=-1) / size.clamp(min=torch.finfo(torch.float32).tiny)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def gains(output: Tensor, expected: Tensor) -> Tensor:
    """[T], the factor that best maps each expected row to the output's."""
    return (output * expected).sum(dim=-1) / expected.square().sum(dim=-1)


def fewest_rows_for_a_factor(oracle: Oracle) -> int:
    """One row alone can be dominated by one value, whose rounding looks like a factor."""
    return 4 if oracle.activations else 2


def judge_rows(oracle: Oracle, call: Call, output: Tensor, limit: float) -> Tensor:
    """[T], true for the rows that are wrong."""
    errors = relative_errors(output, call.expected, call.size)
    offsets = gains(output, call.expected) - 1
    # Where the oracle has no finite answer, the inputs or the weights are at fault and are reported as such.
    bad = (errors > limit) & call.size.isfinite()
    suspects = bad | (offsets.abs() > limit * GAIN_SHARE) if oracle.activations else bad.clone()
    if suspects.any():
        # Some rows are ill-conditioned. Measure what honest rounding does to these, and allow a multiple of that.
        noise, lean = honest_noise(oracle, call[suspects])
        bad[suspects] &= noise.isfinite() & (errors[suspects] > NOISE_MULTIPLE * noise)
        if oracle.activations:
            # Noise moves a row along itself only in step with how far it moves it sideways. A wrong scale does not.
            excused = NOISE_MULTIPLE * lean * _sideways(output, call)[suspects]
            offsets[suspects] *= offsets[suspects].abs() > excused
    return bad | _steadily_scaled(call, offsets, limit * GAIN_SHARE, fewest_rows_for_a_factor(oracle))


def honest_noise(oracle: Oracle, call: Call) -> tuple[Tensor, Tensor]:
    """For each row, the error of an honest kernel, and the ratio of its part along the row to its part across it."""
    rounding = oracle.but(round_to=call.hidden.dtype)
    if not (oracle.activations or oracle.packed):
        is_exact = call.hidden.dtype == torch.float32
        outputs = (call.expected if is_exact else rounding(*call.inputs)[0])[None]
    else:
        dithered = rounding.but(dither=torch.Generator().manual_seed(0))
        pieces = torch.arange(len(call), device=call.hidden.device).split(ROWS_AT_ONCE)
        repeated = (dithered(*call[rows.repeat(DITHERINGS)].inputs)[0] for rows in pieces)
        outputs = torch.cat([piece.unflatten(0, (DITHERINGS, -1)) for piece in repeated], dim=1)
    errors, along = relative_errors(outputs, call.expected, call.size), gains(outputs, call.expected) - 1
    return errors.norm(dim=0) / len(outputs) ** 0.5, along.norm(dim=0) / _sideways(outputs, call).norm(dim=0)


def _sideways(output: Tensor, call: Call) -> Tensor:
    return relative_errors(output, call.expected * gains(output, call.expected)[..., None], call.size)


def _steadily_scaled(call: Call, row_offsets: Tensor, limit: float, fewest: int) -> Tensor:
    """Rows that share one expert, or all rows, of which the lower and upper medians are both off one way."""
    groups = call.lead_experts if call.is_isolated else torch.zeros_like(call.lead_experts)
    members = F.pad(groups == groups.unique()[:, None], (0, 0, 0, 1), value=True)  # [groups + 1, T]
    offsets = torch.where(members, row_offsets, torch.nan)
    off = (offsets.nanmedian(dim=1).values > limit) | ((-offsets).nanmedian(dim=1).values > limit)
    return members[off & (members.sum(dim=1) >= fewest)].any(dim=0) & (row_offsets.abs() > limit / 2)
