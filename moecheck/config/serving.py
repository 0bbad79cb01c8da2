"""The settings of the check `serving`."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from moecheck.config.settings import Settings

MIN_POSITIONS = 128
ANY_TEMPLATE = "any"


class ServingSettings(Settings):
    seed: NonNegativeInt = 0
    load: Literal["light", "full"] | None = None  # None: light at a URL, which others may use or pay for
    max_position: int | None = Field(None, ge=MIN_POSITIONS)
    seconds: float = Field(0.0, ge=0)
    chat_template: str | None = None  # a file or ANY_TEMPLATE, if the server is meant to have another than the model's
    requests: str | None = None  # a file of logged requests
    store_requests: bool = False  # a baseline may hold their text
