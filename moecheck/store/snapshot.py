"""A snapshot: everything that one run measured. A baseline is a snapshot that was accepted."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from moecheck.store.ran import Ran

FORMAT_VERSION = 1
PRIVATE = "private"  # a record's key for text from the user's logs, which a run keeps and a baseline does not


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


class CheckProtocol(BaseModel):
    """How a check measured. Two measurements are comparable only if this is the same."""

    settings: dict[str, Any] = {}
    items: dict[str, str] = {}  # id -> hash of what the model was given


class Interruption(BaseModel):
    status: Literal["fail", "error", "skipped"]
    message: str
    cause: str | None = None
    layer: int | None = None
    tokens: int | None = None


class CheckHeader(BaseModel):
    kind: str  # a key of the checks' registry
    protocol: CheckProtocol = CheckProtocol()
    protocol_hash: str = ""
    gate: dict[str, Any] = {}  # the recipe's settings for judging, which may change without a new baseline
    about: dict[str, Any] = {}
    noise: dict[str, Any] = {}
    repeats: str | None = None  # the check of the same run that this one is compared with
    complete: bool = False  # with an interruption: the engine cannot do this check
    interruption: Interruption | None = None


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    role: Literal["run", "baseline"] = "run"
    created: str = ""
    recipe: str = ""
    requested: dict[str, Any] = {}
    ran: Ran = Ran()
    environment: dict[str, Any] = {}
    false_alarm_budget: float = 0.01
    allow_garbled: bool = False
    fail_on_skipped: bool = False
    fail_on_unverified: bool = False
    accepted: list[dict[str, Any]] = []  # each `accept` that made this baseline, oldest first
    checks: dict[str, CheckHeader] = {}
    files: dict[str, str] = {}  # name -> checksum


@dataclass
class Measurement:
    header: CheckHeader
    records: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    attachments: dict[str, bytes] = field(default_factory=dict)  # for people; never read back


@dataclass
class Snapshot:
    manifest: Manifest
    measurements: dict[str, Measurement] = field(default_factory=dict)
    attachments: dict[str, bytes] = field(default_factory=dict)  # reports and logs; never read back
