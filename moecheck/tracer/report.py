"""What a trace answers. Judging a stored answer needs no torch."""

from dataclasses import dataclass, field

from moecheck.auditor.coverage import Gap
from moecheck.auditor.report import Deviation


@dataclass
class TraceClaim:
    """What a pass says of one part. The limits are of the median layer, and then of the widest."""

    rows: int = 0  # judged, in all layers together
    worst_error: float = 0.0  # of those that passed
    row_limits: list[float] = field(default_factory=list)  # by layer: at which a typical row fails
    smallest_factors: list[float] = field(default_factory=list)  # by layer: on its output, less 1, that would show


@dataclass
class TraceCoverage:
    layers: int = 0
    rows: int = 0
    steps: int = 0
    max_position: int = 0  # that was followed
    max_step_tokens: int = 0
    decode_sizes: list[int] = field(default_factory=list)  # in requests
    graph_sizes: list[int] = field(default_factory=list)  # that were replayed
    paths: list[str] = field(default_factory=list)
    rounding: list[str] = field(default_factory=list)
    claims: dict[str, TraceClaim] = field(default_factory=dict)  # by part


@dataclass
class ErrorMap:
    """For the reports. None: no row was judged there."""

    first_positions: list[int] = field(default_factory=list)  # of each column
    by_position: dict[str, list[float | None]] = field(default_factory=dict)  # by site: the largest error, in limits
    by_expert: dict[str, list[float | None]] = field(default_factory=dict)  # by layer: the median error of its rows


@dataclass
class TraceReport:
    coverage: TraceCoverage = field(default_factory=TraceCoverage)
    deviations: list[Deviation] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    error_map: ErrorMap = field(default_factory=ErrorMap)
