"""What an agent says of its rank. `moecheck/agents/model.py` explains the fields. This needs no torch."""

from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, field_validator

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
    distribution: str | None = None
    shard: NonNegativeInt = 0
    is_sequence_parallel: bool = False
    marks_padding: bool = False
    is_drafter: bool = False
    latent_size: PositiveInt | None = None
    weight_on_input: bool = False

    @property
    def kind(self) -> str:
        """Layers of one kind run the same code."""
        return self.model_dump_json(exclude={"number", "shard"})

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


class Environment(BaseModel):
    libraries: dict[str, str] = {}
    plugins: dict[str, str] = {}
    device: str | None = None
    driver: str | None = None
    variables: list[str] = []


class Description(BaseModel):
    dtype: Literal["float32", "bfloat16", "float16"]
    gpu: Gpu | None
    ranks: PositiveInt
    hidden_size: PositiveInt | None = None
    rank: int = 0
    process: int | None = None
    data_rank: NonNegativeInt = 0
    replica: NonNegativeInt = 0
    replicas: PositiveInt = 1
    replica_id: str = ""
    rebalance_interval: PositiveInt | None = None
    drafter: str | None = None
    environment: Environment = Environment()
    max_tokens: PositiveInt
    has_graphs: bool
    can_dither: bool = False
    untraceable: str | None = None
    tap: TapFacts | None = None
    layers: list[LayerFacts]
