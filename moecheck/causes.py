"""The `cause` of a finding. Scripts read these values, so a released one never changes."""

from enum import StrEnum


class Cause(StrEnum):
    # The experts' kernel
    SCALED = "scaled"  # reported with its factor, as in "scaled x2"
    EXPERTS_SCALED = "experts scaled"
    EXPERT_DEAD = "expert dead"
    EXPERTS_SWAPPED = "experts swapped"
    WRONG_EXPERT_MAP = "wrong expert map"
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

    # The trace
    RANKS_DISAGREE = "ranks disagree"

    # Weights and scales
    WEIGHTS_DIFFER = "weights differ"
    WRONG_SCALES = "wrong scales"
    LEFT_UNQUANTIZED = "left unquantized"
    GLOBAL_SCALE_DROPPED = "global scale dropped"
    BAD_INPUT_SCALE = "bad input scale"
    BAD_WEIGHT_SCALE = "bad weight scale"
    EXPERT_MISSING = "expert missing"
    TENSOR_MISSING = "tensor missing"
    EXPERTS_DUPLICATED = "experts duplicated"
    TENSOR_ZERO = "tensor zero"
    WRONG_SHAPE = "wrong shape"
    BAD_KV_SCALE = "bad KV scale"
    CONFIG_DIFFERS = "config differs"

    # What ran
    BACKEND_DID_NOT_RUN = "backend did not run"
    BACKEND_FELL_BACK = "backend fell back"
    BACKEND_DELEGATES = "backend delegates"
    PACKED_WEIGHTS_UNUSED = "packed weights unused"
    MISLOADED = "checkpoint misloaded"
    UNVERIFIED = "unverified"
    ANOTHER_MODEL = "another model"
    ANOTHER_DTYPE = "another dtype"
    ANOTHER_QUANTIZATION = "another quantization"
    ANOTHER_PARALLEL_LAYOUT = "another parallel layout"
    KERNEL_DID_NOT_RUN = "kernel did not run"
    LOG_DIFFERS = "log differs"
    EXPERTS_NOT_SHARDED = "experts not sharded"
    NOT_TENSOR_PARALLEL = "not tensor-parallel"

    # replay
    ROUTING_CHANGED = "routing changed"
    LAYER_OUTPUT_CHANGED = "layer output changed"

    # golden
    DIFFERS_FROM_BASELINE = "differs from baseline"
    FARTHER_FROM_REFERENCE = "farther from reference"
    DECODE_DIFFERS_FROM_PREFILL = "decode differs from prefill"
    DEPENDS_ON_BATCH_SIZE = "depends on batch size"
    NOT_GREEDY = "not greedy"
    EXPECTATION_NOT_MET = "expectation not met"
    GARBLED = "garbled"

    # serving, and a task's replies
    UNLIKELY_TOKENS = "unlikely tokens"
    WRONG_TEMPERATURE = "wrong temperature"
    CONTEXT_HARMS = "long context harms"
    WRONG_PROMPT = "wrong chat prompt"
    WRONG_TEXT = "text differs from its tokens"
    BAD_TOOL_CALL = "bad tool call"

    # speculation
    NOTHING_ACCEPTED = "nothing accepted"
    SPECULATION_CHANGES_OUTPUT = "speculation changes the output"
    ACCEPTANCE_LENGTH_FELL = "acceptance length fell"

    # Tasks
    SCORE_FELL = "score fell"
    BELOW_EXPECTED_SCORE = "below expected score"
    REPLIES_EMPTY = "replies empty"
    REPLIES_CUT_OFF = "replies cut off"
    REPLIES_GARBLED = "replies garbled"
    REPLY_LENGTH_CHANGED = "reply length changed"

    # Any check
    CRASH = "crash"
    SKIPPED = "skipped"
    BACKENDS_DISAGREE = "backends disagree"
