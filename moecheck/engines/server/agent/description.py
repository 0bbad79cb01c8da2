"""What an agent says of its rank. `moecheck/agents/model.py` explains the fields. This needs no torch."""

from typing import Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator

from moecheck.formats.names import format_name


class LayerFacts(BaseModel):
    number: int
    kernels: list[tuple[PositiveInt, str]] = Field(min_length=1)
    weights: str | None
    activations: str | None
    takes_logits: bool
    shards: PositiveInt
    experts_are_reduced: bool
    block_is_reduced: bool | None
    shows_choice: bool = False

    @field_validator("weights", "activations")
    @classmethod
    def _by_usual_name(cls, spelling: str | None) -> str | None:
        return format_name(spelling)


class Gpu(BaseModel):
    uuid: str
    free_bytes: int


class TapFacts(BaseModel):
    graph_sizes: list[PositiveInt]
    max_requests: int
    kv_cache: str | None
    replica: int = 0


class Description(BaseModel):
    dtype: Literal["float32", "bfloat16", "float16"]
    gpu: Gpu | None
    ranks: PositiveInt
    rank: int = 0
    max_tokens: PositiveInt
    has_graphs: bool
    can_dither: bool = False
    uncallable: str | None = None
    tap: TapFacts | None = None
    layers: list[LayerFacts]
