"""The fields that judging reads from a stored check. Others are let through, so that a later version may add some."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Stored(BaseModel):
    model_config = ConfigDict(strict=True)


class Deviation(Stored):
    layer: int
    source: str
    cause: str


class Coverage(Stored):
    layers: int
    experts: int
    calls: int
    worst_error: float
    limit: float


class AuditAbout(Stored):
    coverage: Coverage
    notes: list[str]


class LayerNoise(Stored):
    median: list[Size]
    mean: list[Size]
    rerouted: list[Size]
    reweighted: list[Size]


class Noise(Stored):
    median_kl: Size = 0
    mean_kl: Size = 0
    p99_kl: Size = 0
    max_kl: Size = 0
    tie: Size = 0
    top_changed: Size = 0
    layers: LayerNoise | None = None


class TraceAbout(Stored):
    layers: list[int]
    experts: PositiveInt


class ReplayGate(Stored):
    max_mean_kl: Size | None = None


class Expectation(Stored):
    contains: str | None
    regex: str | None
    builtin: bool


class GoldenGate(Stored):
    expectations: dict[str, Expectation]
    max_mean_kl: Size | None = None


class TaskAbout(Stored):
    label: str
    in_order: PositiveInt | None = None
    unscored: list[str] = []


class Probe(Stored):
    id: str
    tokens: list[str]
    likeliest: list[str] = Field(min_length=1)


class GoldenRecord(Stored):
    id: str
    batch_size: PositiveInt
    prompt: str
    text: str
    tokens: list[int]


class Item(Stored):
    id: str
    scores: dict[str, float]
    reply: str = ""
    tokens: NonNegativeInt = 0
    garbled: list[str] = []


class Draft(Stored):
    id: str
    text: str
    tokens: PositiveInt
    steps: PositiveInt
    margin: float = 0.0


class TaskGate(Stored):
    metric: str
    higher_is_better: bool | None
    allowed_drop: Size
    expect: dict[str, Size] | None
    gated: list[str] = []
    directions: dict[str, bool | None] = {}
