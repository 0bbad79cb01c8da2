"""What a check provides: a plan that measures, a validation of what was stored, and a judge."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from moecheck.compare.precision import Gap
from moecheck.compare.verdict import CheckResult
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine
from moecheck.store.snapshot import CheckHeader, Measurement

SENT_AS = "prompts sent as"  # a key of a protocol's settings, only where they were sent as text


@dataclass(frozen=True)
class JudgeContext:
    """What a measurement is judged against."""

    baseline: Measurement | None
    dtype: str  # or the activations' format: a key of limits.FLOORS
    alpha: float  # a task's share of the run's false-alarm budget
    gap: Gap | None = None  # between the baseline and the run, if they do not round alike
    same_stack: bool = False  # both have one engine, version, backend, device and layout
    allow_garbled: bool = False
    recording: bool = False  # a baseline may hold a healthy model's few bad replies
    reference: Measurement | None = None  # of higher precision; the run may be as far from it as the baseline is
    reference_gap: Gap | None = None  # between the reference and the run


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


class Check(Protocol):
    """A check's module."""

    def plan(self, name: str, recipe: Recipe, engine: Engine) -> Plan: ...

    def validate(self, measurement: Measurement) -> None:
        """Raise ValueError, KeyError or TypeError unless a finished measurement, as read from a file, can be judged."""

    def judge(self, name: str, measured: Measurement, context: JudgeContext) -> CheckResult: ...
