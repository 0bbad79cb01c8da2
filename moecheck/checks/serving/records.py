"""The check as it is stored: a record for each reply, and what the traffic reached."""

from typing import Any

from pydantic import NonNegativeInt

from moecheck.checks.rescoring import StoredLikelihood, StoredToken
from moecheck.store.snapshot import PRIVATE, Measurement
from moecheck.store.validation import Size, Stored

Record = dict[str, Any]


class Texts(Stored):
    """All that quotes a request or its reply."""

    tokens: list[StoredToken] = []
    found: dict[str, list[str]] = {}  # by cause: what came, and what should have
    stuck: str | None = None
    refusal: str | None = None
    logged_tokens: list[StoredToken] = []


class ContextLoss(Stored):
    """By how many nats the prompt's last tokens are less likely in the whole prompt than after a short part of it."""

    mean: float
    stderr: Size


class ReplyRecord(Stored):
    id: str
    is_logged: bool = False
    features: list[str] = []
    draw: str = ""
    positions: NonNegativeInt = 0  # of the prompt and the reply together
    likelihood: StoredLikelihood | None = None
    unjudged: str | None = None  # why it has no likelihood
    is_refused: bool = False
    is_stuck: bool = False
    context: ContextLoss | None = None
    problems: dict[str, str] = {}  # by cause
    has_response: bool = False
    logged_response: StoredLikelihood | None = None
    texts: Texts = Texts()
    private: Texts = Texts()  # in its place for a logged request


class Trigger(Stored):
    cause: str
    conditions: list[str]
    note: str
    file: str


class ServingAbout(Stored):
    load: str
    is_rescored: bool
    may_rescore: bool = False  # by its engine's design
    most_in_flight: NonNegativeInt
    chat_refusal: str | None = None
    is_template_compared: bool = False
    kv_cache_uses: Size | None = None
    logged: NonNegativeInt = 0  # requests in the user's file
    logged_with_images: NonNegativeInt = 0
    trigger: Trigger | None = None


def texts_of(record: Record) -> Record:
    return record.get("texts") or record.get(PRIVATE) or {}


def validate(measurement: Measurement) -> None:
    ServingAbout.model_validate(measurement.header.about)
    for record in measurement.records:
        ReplyRecord.model_validate(record)
