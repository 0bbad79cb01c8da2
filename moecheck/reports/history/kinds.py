"""The ways in which a cell can be broken."""

from moecheck.compare.verdict import INCONCLUSIVE

QUALITY, NUMERICS = "quality fell", "numerics changed"
KERNEL_RAISED, OTHER_RAN = "kernel raised", "something else ran"
CRASHED, TIMED_OUT, CANNOT_RUN = "crashed", "timed out", "cannot run"

# The gravest first: a cell with several findings is filed under that.
KINDS = {
    CRASHED: "The cell's process died.",
    QUALITY: "A score fell, or replies are garbled, NaN or wrong.",
    KERNEL_RAISED: "The backend raised an exception.",
    OTHER_RAN: "The backend or the quantization was not the one asked for.",
    NUMERICS: "The model computes something else, though no score or reply was seen to suffer.",
    TIMED_OUT: "The cell was stopped before it had a verdict.",
    CANNOT_RUN: "The cell gave no verdict.",
    INCONCLUSIVE: "A score may have fallen, and its items are too few to tell.",
}
# These name a fault's cause and place. The others see its effects.
LOCATING_CHECKS = ("audit", "audit-after-load", "scan", "trace")
MAX_PROBLEMS = 8  # of one check, in a night's line


def gravity(kind: str) -> int:
    """0 for the gravest."""
    return list(KINDS).index(kind) if kind in KINDS else len(KINDS)
