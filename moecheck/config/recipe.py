"""What is checked, and how strictly."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from moecheck.config.matrix import Matrix
from moecheck.config.serving import ServingSettings
from moecheck.config.settings import Settings
from moecheck.config.target import Target

BUILTIN_DATA = "builtin"
MAX_AUDIT_TOKENS = 2**18
MAX_REPEATS = 256
SEND_REQUESTS = frozenset({"serving", "trace"})  # the checks that logged requests join
MAX_TEXT_TOKENS = 2**18
MIN_TRACED_POSITIONS = 320  # the longest of the trace's short requests fits in them


class AuditSettings(Settings):
    seed: NonNegativeInt = 0
    tolerance: float | None = Field(None, gt=0, lt=1)
    tokens: list[Annotated[int, Field(ge=1, le=MAX_AUDIT_TOKENS)]] = []
    max_tokens: int | None = Field(None, ge=4)
    expert_tp: PositiveInt = 1


class TraceSettings(Settings):
    seed: NonNegativeInt = 0
    max_position: int = Field(8192, ge=MIN_TRACED_POSITIONS)


class ScanSettings(Settings):
    original: str | None = Field(None, min_length=1)


class ReplaySettings(Settings):
    probes: Literal["quick", "full", "none"] = "quick"
    texts: list[Annotated[str, Field(min_length=1)]] = []
    text_file: str | None = None
    max_text_tokens: int = Field(8192, ge=2, le=MAX_TEXT_TOKENS)
    max_mean_kl: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if self.probes == "none" and not (self.texts or self.text_file):
            raise ValueError("with no probes, give texts of your own")
        return self


class GoldenPrompt(Settings):
    id: str | None = None
    prompt: str = Field(min_length=1)
    chat: bool = False
    contains: str | None = None
    regex: str | None = None

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error
        return pattern


class GoldenSettings(Settings):
    builtin_prompts: bool = True
    prompts: list[GoldenPrompt] = []
    prompt_file: str | None = None
    batch_sizes: list[PositiveInt] = Field([1, 3, 6], min_length=1)
    max_tokens: PositiveInt = 20
    repeat_tokens: PositiveInt = 6

    @model_validator(mode="after")
    def _has_prompts(self) -> Self:
        if not self.builtin_prompts and not (self.prompts or self.prompt_file):
            raise ValueError("with builtin_prompts off, give prompts of your own")
        return self


class SpeculationSettings(Settings):
    max_tokens: int = Field(32, ge=4)
    allowed_drop: float = Field(0.05, ge=0, lt=1)


class Sampling(Settings):
    temperature: float = Field(gt=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: PositiveInt | None = None
    seed: NonNegativeInt = 0


class Expectation(Settings):
    score: float = Field(ge=0)
    stderr: float = Field(0.0, ge=0)


class TaskSettings(Settings):
    data: str | None = None
    limit: PositiveInt | None = None
    shots: NonNegativeInt | None = None
    fixed_shots: bool = False
    chat: bool = False
    system_prompt: str | None = Field(None, min_length=1)
    max_tokens: PositiveInt | None = None
    sampling: Sampling | None = None
    repeats: int | None = Field(None, ge=1, le=MAX_REPEATS)
    metric: str | None = None
    allowed_drop: float = Field(0.0, ge=0)
    rule_out: float | None = Field(None, gt=0)
    expect: Expectation | None = None

    @model_validator(mode="after")
    def _rules_out_no_allowed_drop(self) -> Self:
        if self.rule_out and self.rule_out <= self.allowed_drop:
            raise ValueError("rule_out must be larger than allowed_drop, or a drop that is allowed could never pass")
        return self


class Recipe(Settings):
    name: str = Field("recipe", pattern=r"^\w[\w .+-]*$")
    target: Target = Target()
    matrix: Matrix | None = None
    checks: list[str] = Field(["audit", "replay", "golden"], min_length=1)
    audit: AuditSettings = AuditSettings()
    trace: TraceSettings = TraceSettings()
    scan: ScanSettings = ScanSettings()
    replay: ReplaySettings = ReplaySettings()
    golden: GoldenSettings = GoldenSettings()
    speculation: SpeculationSettings = SpeculationSettings()
    serving: ServingSettings = ServingSettings()
    tasks: dict[str, TaskSettings] = {}
    chat_template_args: dict[str, Any] = {}
    reasoning_end: str | None = Field(None, min_length=1)
    false_alarm_budget: float = Field(0.01, gt=0, lt=0.5)
    allow_garbled: bool = False
    confirm_run_unsafe_code: SkipJsonSchema[bool] = False  # only the flag may set it
    fail_on_skipped: bool = False
    fail_on_unverified: bool = False
    _lists_checks: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _with_default_checks(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        """A task that is set up is meant to run, unless `checks` says otherwise."""
        if not isinstance(fields, dict):
            return validate(fields)
        lists_checks = "checks" in fields
        if isinstance(fields.get("tasks"), dict):
            tasks = {name: settings or {} for name, settings in fields["tasks"].items()}
            fields = {"checks": ["audit", "replay", "golden", *tasks], **fields, "tasks": tasks}
        recipe = validate(fields)
        recipe._lists_checks = lists_checks
        return recipe

    @property
    def has_default_checks(self) -> bool:
        return not self._lists_checks

    @property
    def traces_by_default(self) -> bool:
        """On an engine that can be traced."""
        return self.has_default_checks and "audit" in self.checks and self.target.server.agent

    def with_only(self, checks: list[str]) -> Self:
        recipe = self.model_copy(update={"checks": checks})
        if not SEND_REQUESTS.intersection(checks):
            recipe = recipe.model_copy(update={"serving": self.serving.model_copy(update={"requests": None})})
        recipe._lists_checks = True
        return recipe

    def task(self, name: str) -> TaskSettings:
        return self.tasks.get(name, TaskSettings())
