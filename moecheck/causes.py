"""The `cause` of a finding. Scripts read these values, so a released one never changes."""

from enum import StrEnum


class Cause(StrEnum):
    # The experts' kernel
    SCALED = "scaled"  # reported with its factor, as in "scaled x2"
    EXPERTS_SCALED = "experts scaled"
    EXPERT_DEAD = "expert dead"
    EXPERTS_SWAPPED = "experts swapped"
    GATE_UP_SWAPPED = "gate and up swapped"
    WRONG_LAYOUT = "wrong weight layout"
    WRONG_ACTIVATION = "wrong activation"
    BIAS_DROPPED = "bias dropped"
    INPUTS_DROPPED = "inputs dropped"
    ROUTER_WEIGHT_MISPLACED = "router weight misplaced"
    WEIGHTS_NOT_PERMUTED = "router weights not permuted"
    ROWS_DROPPED = "rows dropped"
    ROWS_REPEATED = "rows repeated"
    STALE_ROWS = "stale rows"
    LOW_PRECISION = "low precision"
    ACTIVATIONS_UNQUANTIZED = "activations left unquantized"
    NON_FINITE = "non-finite"
    NOT_REPEATABLE = "not repeatable"
    KERNEL_RAISES = "kernel raises"
    INPUTS_CHANGED = "inputs changed"
    UNEXPLAINED = "unexplained"

    # The rest of the block
    WRONG_ROUTING = "wrong routing"
    ROUTER_LOW_PRECISION = "router in low precision"
    ROUTED_SCALE = "wrong routed scale"
    SHARED_EXPERT = "wrong shared expert"

    # Weights and scales
    WEIGHTS_DIFFER = "weights differ"
    WRONG_SCALES = "wrong scales"
    LEFT_UNQUANTIZED = "left unquantized"
    GLOBAL_SCALE_DROPPED = "global scale dropped"
    BAD_INPUT_SCALE = "bad input scale"
