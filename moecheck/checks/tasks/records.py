"""A task as it is stored."""

from pydantic import NonNegativeInt, PositiveInt

from moecheck.checks.rescoring import StoredLikelihood, StoredToken
from moecheck.store.snapshot import Measurement
from moecheck.store.validation import Size, Stored, require, require_each_once


class TaskAbout(Stored):
    label: str
    in_order: PositiveInt | None = None
    unscored: list[str] = []


class TaskGate(Stored):
    metric: str
    higher_is_better: bool | None
    allowed_drop: Size
    rule_out: Size | None = None
    expect: dict[str, Size] | None
    gated: list[str] = []
    directions: dict[str, bool | None] = {}


class ItemRecord(Stored):
    id: str
    scores: dict[str, float]
    reply: str = ""
    tokens: NonNegativeInt = 0
    characters: NonNegativeInt = 0
    garbled: list[str] = []
    stuck: str | None = None  # the first of the item's replies that is
    to_rescore: list[NonNegativeInt] = []  # the first reply's tokens, until the task has ended
    likelihood: StoredLikelihood | None = None
    unlikely_tokens: list[StoredToken] = []


def validate(measurement: Measurement) -> None:
    TaskAbout.model_validate(measurement.header.about)
    gate = TaskGate.model_validate(measurement.header.gate)
    if gate.model_fields_set & {"gated", "directions"}:
        require(gate.gated[:1] == [gate.metric], "its gated metrics do not begin with its first")
        require(all(gate.directions.get(key) is not None for key in gate.gated), "a gated metric has no direction")
    ids = [ItemRecord.model_validate(record).id for record in measurement.records]
    require_each_once(ids, measurement.header.protocol.items)
