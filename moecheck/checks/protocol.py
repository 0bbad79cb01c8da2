"""What a check provides: a plan that measures, a validation of what was stored, and a judge."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from moecheck.compare.precision import Gap
from moecheck.compare.verdict import CheckResult
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine
from moecheck.store.snapshot import CheckHeader, Measurement, Snapshot

SENT_AS = "prompts sent as"  # a key of a protocol's settings, only where they were sent as text
LONG_PROBE = "long-context"  # the id of replay's probe that either side of a comparison may lack
TEXT_WINDOW = "text_window"  # a key of replay's `about`: a user's text of more tokens was cut


@dataclass(frozen=True)
class JudgeContext:
    """What a measurement is judged against."""

    baseline: Measurement | None
    dtype: str  # or the activations' format: a key of limits.FLOORS
    alpha: float  # a task's share of the run's false-alarm budget
    rescoring_alpha: float = 0.0  # and that of the likelihood of this check's replies
    gap: Gap | None = None  # between the baseline and the run, if they do not round alike
    same_stack: bool = False  # both have one engine, version, backend, device and layout
    allow_garbled: bool = False
    recording: bool = False  # a baseline may hold a healthy model's few bad replies
    reference: Measurement | None = None  # of higher precision; the run may be as far from it as the baseline is
    reference_gap: Gap | None = None  # between the reference and the run
    tasks_alone: bool = False  # the verdict rests on its tasks, so a large drop is no pass


class Plan(Protocol):
    """A check that is ready to run: its inputs are read and valid, and no weights are loaded yet."""

    header: CheckHeader

    def measure(self, into: Measurement) -> Iterator[None]:
        """Yields wherever the measurement so far can be judged, with `header.complete` set if it is the last."""

    def measure_noise(self, measured: Measurement) -> None:
        """Repeat under harmless variation, and store the spread in the header."""


@runtime_checkable
class HasPrompts(Protocol):
    """A plan that can be made before the engine knows its context length."""

    def require_fit(self) -> None:
        """Raises UsageError for a prompt that is too long."""


@runtime_checkable
class FollowsBaseline(Protocol):
    """A plan whose inputs depend on what the baseline holds. It is found only once the engine is running."""

    def follow(self, baseline: CheckHeader) -> None:
        """Takes the baseline's inputs, and changes `header` to match."""


def follow_baseline(plans: Mapping[str, Plan], baseline: Snapshot) -> None:
    """Call it before the snapshot starts, which copies the headers. A repeat follows as its first check does."""
    for name, plan in plans.items():
        stored = baseline.measurements.get(plan.header.repeats or name)
        if stored and not stored.header.interruption and isinstance(plan, FollowsBaseline):
            plan.follow(stored.header)


class Check(Protocol):
    """A check's module."""

    def plan(self, name: str, recipe: Recipe, engine: Engine) -> Plan: ...

    def validate(self, measurement: Measurement) -> None:
        """Raise ValueError, KeyError or TypeError unless a finished measurement, as read from a file, can be judged."""

    def judge(self, name: str, measured: Measurement, context: JudgeContext) -> CheckResult: ...
