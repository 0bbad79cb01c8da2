"""Every number that decides whether a layer passes. docs/audit.md has the rule as formulas, and what was measured.

Errors are relative to the size of the right value. A floor is the least error that counts, and a ceiling the widest
limit under which a pass still means something.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.auditor.model import StoredLayer
from moecheck.auditor.protocol import LayerSpec
from moecheck.formats.activations import ActivationFormat


@dataclass(frozen=True)
class Floors:
    row: float  # of one row's error
    gain: float  # of one expert's steady factor

    @property
    def call_gain(self) -> float:
        """Of a factor on all rows of a call, which may be few."""
        return max(self.row / 2, self.gain)


DTYPE_FLOORS = {
    torch.float32: Floors(1e-4, 5e-5),
    torch.float16: Floors(5e-3, 2.4e-3),
    torch.bfloat16: Floors(0.025, 6e-3),
}
ACTIVATION_FLOORS = {8: Floors(0.025, 0.012), 4: Floors(0.025, 0.03)}  # by bits
WIDE_SCALE_GAIN_FLOOR = 0.012  # three scales that are rounded to bf16 can move a whole expert by that much

# One row. Its limit comes from simulated correct kernels. The means cover what the model of the rounding leaves out,
# and the sigmas the tail of a row whose error comes from a few large values.
SIMULATIONS = 32
NOISE_MEAN_FACTOR = 2
NOISE_SIGMAS = 9
CLOSE_NOISE_SIGMAS = 5  # a kernel that the model matches closely differs only where a tie rounds the other way
LONG_SUM_FACTOR = 1.5  # a long sum's error depends on how far it strays on the way, which is not simulated
TILE_COLUMNS = 16
TILE_FLOOR_FACTOR = 2
OUTLIER_FACTOR = 3  # a column counts as at most this many typical ones
# Past a clamp, rounding can flip one neuron, which is rare and large. A few wrong rows must stand out from that.
FEW_ROWS = 8
TAIL_SIMULATIONS = 512
TAIL_FACTOR = 1.25
OCTAVE = 1.0  # of headroom. fp8 rounds alike at twice a scale, so scales of no known kind all lie within it
CLAMP_ERROR_FACTOR = 1.5  # on the first product's rounding, so that a flip which one kernel in 1,000 makes is met

# A factor on a whole call.
CALL_GAIN_SIGMAS = 7
CALL_GAIN_ROWS = 16
MAX_ROWS_AVERAGED_IF_BIASED = 4  # a rounding that is not modelled may be biased, and a bias does not average out

# A median over many rows: of an expert's gain, of a column's, or of a term of the block.
WRONG_SIGMAS = 6.0
CLEAR_SIGMAS = 3.0
MIN_ROWS_FOR_MEDIAN = 32
FLOOR_SHARE = 0.6  # of the smallest fault that is sure to show
TWIN_FLOOR_FACTOR = 2  # the floor of the error that twin rows share, in gain floors
BIAS_FACTOR = 1.5  # on the bias that a rounding which is not modelled could have
ABSORBED_EPS = 0.25  # a term's factor that moves the block's sum by less than so many epsilons is lost in its rounding

# Ceilings. A value is quantized three times on its way, in gate, up and down, and loses at most half a step each time:
# 1/16 of itself in fp8, and 1/4 in fp4. An integer's step depends on its neighbours, so it is allowed as much as fp4.
FP8_LOSS_CEILING = 3 / 16
COARSE_LOSS_CEILING = 3 / 4
USUAL_LOSS_FACTOR = 1.25  # beside huge outliers even the usual scales lose more than those, and the ceiling follows
ROW_LIMIT_CEILING = 1.0  # under a wider limit, a row of zeros would pass
# A kernel's loss is too small for the format that it declares if it is under both of these shares.
MIN_SHARE_OF_USUAL_LOSS = 0.45
MIN_SHARE_OF_FINEST_LOSS = 0.75

# The router's weights.
MIN_WEIGHT_ERROR = 1e-4
WEIGHT_EPS_FACTOR = 2
WEIGHT_GAIN_FLOOR = 0.008  # of a factor on all of them. Two roundings of a routed scale to bf16 stay under it
NEGLIGIBLE_WEIGHT = 1e-6  # of a token's largest

# Loaded weights. Rounding to the nearest step loses at most half of one on every weight, and 0.29 of one on average.
ROW_STEPS = 0.51
MATRIX_STEPS = 0.36
MATRIX_GAIN_SHARE = 0.4  # clipping shrinks a matrix in step with the format's loss. A wrong scale moves all of it
SMALL_ROW = 0.1  # of the mean row. A smaller one can underflow a shared scale, and does not matter

# Where the engine states no largest call, a kernel may run out of memory past this.
MAX_TOKENS_THAT_MUST_FIT = 513


def floors_for(spec: LayerSpec, stored: StoredLayer, dtype: torch.dtype, tolerance: float | None) -> Floors:
    """`tolerance` is the user's, in the place of the row floor."""
    floors = DTYPE_FLOORS[dtype]
    has_wide_scale = stored.weight_format is not None and stored.weight_format.has_wide_scale
    if spec.activations:
        floors = ACTIVATION_FLOORS[spec.activations.bits]
    elif dtype == torch.bfloat16 and spec.packed and has_wide_scale:
        floors = replace(floors, gain=WIDE_SCALE_GAIN_FLOOR)
    if tolerance is None:
        return floors
    if spec.activations:
        return Floors(tolerance, max(tolerance / 2, floors.gain))
    return Floors(tolerance, tolerance / 2)


def block_floors(of_experts: Floors, stored: StoredLayer) -> Floors:
    block = stored.block
    if block and block.dense_formats:
        of_dense = ACTIVATION_FLOORS[min(inputs.bits for inputs in block.dense_formats)]
    elif block and (block.shared or block.has_transforms) and stored.weight_format:
        of_dense = DTYPE_FLOORS[torch.bfloat16]  # a loader may dequantize them in bf16
    else:
        return of_experts
    return Floors(max(of_experts.row, of_dense.row), max(of_experts.gain, of_dense.gain))


def noise_limit(simulated: Tensor, is_close: bool, has_long_sums: bool) -> Tensor:
    """From the errors of correct kernels, [SIMULATIONS, ...]. Where one of those overflows, nothing is wrong."""
    sigmas = CLOSE_NOISE_SIGMAS if is_close else NOISE_SIGMAS
    limit = NOISE_MEAN_FACTOR * simulated.mean(dim=0) + sigmas * simulated.std(dim=0)
    if has_long_sums:
        limit *= LONG_SUM_FACTOR
    return limit.nan_to_num(torch.inf, torch.inf)


def loss_ceiling(activations: ActivationFormat) -> float:
    """The most that a typical row loses to this format, unless its scales clip or flush the values."""
    return FP8_LOSS_CEILING if activations.name in ("fp8", "mxfp8") else COARSE_LOSS_CEILING
