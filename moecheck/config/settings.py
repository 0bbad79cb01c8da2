"""The base of everything that a recipe can hold."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A misspelt key must never be dropped in silence."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)
