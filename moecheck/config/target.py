"""What runs: a model, with a backend, in a precision."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from moecheck.errors import unknown_name

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class Settings(BaseModel):
    """A misspelt key must never be dropped in silence."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Target(Settings):
    model: str = DEFAULT_MODEL
    revision: str | None = None
    engine: str = "transformers"
    backend: str | None = None
    quant: str = "none"
    dtype: str | None = None
    device: str | None = None
    inject: str | None = None
    no_delegate: bool = False

    @field_validator("dtype")
    @classmethod
    def _spell_out(cls, dtype: str | None) -> str | None:
        if dtype is not None and dtype not in {*DTYPES, *DTYPES.values()}:
            raise unknown_name("dtype", dtype, {*DTYPES, *DTYPES.values()})
        return DTYPES.get(dtype or "", dtype)

    @property
    def is_local(self) -> bool:
        return Path(self.model).is_dir()

    def portable(self) -> dict[str, Any]:
        """The target as it is stored and reported: nothing in it depends on where files lie."""
        fields = self.model_dump()
        if self.is_local or Path(self.model).is_absolute():
            fields["model"] = Path(self.model).resolve().name
        if self.backend and Path(self.backend).is_absolute():
            fields["backend"] = Path(self.backend).name
        return fields
