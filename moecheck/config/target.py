"""What runs: a model, with a backend, in a precision, on an engine."""

import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from moecheck.config.settings import Settings
from moecheck.errors import UsageError, unknown_name

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SERVED_MODEL = ""  # whichever the server at --url has
LOCAL_ENGINE = "transformers"
OPENAI_ENGINE = "openai"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class ServerSettings(Settings):
    """How a server is started and spoken to. None of it is stored, since any of it may be secret."""

    command: list[str] | None = Field(None, min_length=1)
    args: list[str] = []
    env: dict[str, str] = {}
    options: dict[str, Any] = {}  # TensorRT-LLM's --config file
    agent: bool = True  # in vLLM and SGLang
    tokenizer: str | None = None
    kernels: list[Annotated[str, Field(min_length=1)]] = []  # each is part of the name of one that must run
    log_has: list[str] = []
    log_lacks: list[str] = []
    api_key_env: str | None = None
    concurrency: int = Field(2048, ge=1, le=4096)
    request_timeout: PositiveFloat = 600
    start_timeout: PositiveFloat = 1800


class Target(Settings):
    model: str = DEFAULT_MODEL
    revision: str | None = None
    architecture: dict[str, Any] | None = None  # a spec of the user's own, for a model that moecheck does not know
    engine: str = LOCAL_ENGINE
    backend: str | None = None
    quant: str = "none"
    dtype: str | None = None
    device: str | None = None
    tp: PositiveInt = 1
    ep: PositiveInt = 1
    speculative: str | None = None
    inject: str | None = None
    no_delegate: bool = False
    trust_remote_code: bool = False
    url: str | None = None
    server_log: str | None = None
    server: ServerSettings = ServerSettings()

    @field_validator("dtype")
    @classmethod
    def _spell_out(cls, dtype: str | None) -> str | None:
        if dtype is not None and dtype not in {*DTYPES, *DTYPES.values()}:
            raise unknown_name("dtype", dtype, {*DTYPES, *DTYPES.values()})
        return DTYPES.get(dtype or "", dtype)

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None and not (re.match(r"https?://[^\s/]+\S*$", url) and _has_valid_port(url)):
            raise UsageError("The server's URL should look like http://127.0.0.1:8000.")
        return url

    @property
    def is_local(self) -> bool:
        return bool(self.model) and Path(self.model).exists()

    def portable(self) -> dict[str, Any]:
        """The target as it is stored and reported: no secret, and nothing that depends on where files lie."""
        fields = self.model_dump(exclude={"server", "server_log"})
        if self.architecture is None:
            del fields["architecture"]
        if self.is_local or Path(self.model).is_absolute():
            fields["model"] = Path(self.model).resolve().name
        for name in ("backend", "speculative"):
            if fields[name] and Path(fields[name]).is_absolute():
                fields[name] = Path(fields[name]).name
        return fields | {"url": self.url and without_credentials(self.url)}


class SeededTarget(Target):
    """Only its configuration is read. This is for the audit alone, so no recipe can name it."""

    random_weights: bool


def _has_valid_port(url: str) -> bool:
    try:
        urlsplit(url).port  # noqa: B018
    except ValueError:
        return False
    return True


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=://).*@|[?#].*", "", url)
