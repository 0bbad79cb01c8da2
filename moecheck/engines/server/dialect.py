"""What differs between servers: their flags, requests, replies and log lines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from moecheck.config.target import SERVED_MODEL, Target
from moecheck.engines.protocol import GenerateRequest, Logprobs, ScoreRequest, Tokenizer
from moecheck.engines.server.client import Client
from moecheck.engines.server.model import ModelFiles
from moecheck.engines.server.replies import Completion
from moecheck.engines.server.tokenizer import FileTokenizer
from moecheck.errors import NoVerdict, UsageError

MAX_STOPS = 4  # vLLM refuses more; the rest are cut from the reply
OPTIONS_FILE = "{options}"  # in a command, where the path of the options' file goes


@dataclass
class Facts:
    """What a server says of itself, through its endpoints and its log. None: it does not say."""

    model: str | None = None
    name: str | None = None  # what a request must call the model
    version: str | None = None
    context_length: int | None = None
    slots: int | None = None  # requests that it can decode together
    dtype: str | None = None
    quant: str | None = None
    activations: str | None = None
    kv_cache: str | None = None
    device: str | None = None
    tp: int | None = None
    ep: int | None = None
    speculative: str | None = None
    backends: list[str] = field(default_factory=list)  # seen to run
    backend_setting: str | None = None  # what it resolved the flag to, which it may still depart from in silence
    expert_formats: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # of the log, as evidence


class Dialect(ABC):
    program: ClassVar[tuple[str, ...]]
    api_key_env: ClassVar[str]
    log_start: ClassVar[str]  # in the first lines of each start, since a log may hold several
    scoring_obstacle: ClassVar[str | None] = None
    takes: ClassVar[frozenset[str]]  # the target's fields that have a flag here

    def __init__(self, target: Target, client: Client) -> None:
        self.target, self.client = target, client
        self.facts = client.run(self.describe)

    @staticmethod
    @abstractmethod
    def arguments(target: Target) -> list[str]: ...

    @staticmethod
    def options(target: Target) -> dict[str, Any]:
        """The content of OPTIONS_FILE."""
        if target.server.options:
            raise UsageError(f"Only trtllm takes server.options. Give {target.engine} its flags under server.args.")
        return {}

    @abstractmethod
    async def describe(self) -> Facts: ...

    @abstractmethod
    def read_log(self, log: str, facts: Facts) -> None: ...

    @abstractmethod
    async def complete(self, batch: Sequence[GenerateRequest], top_k: int = 0) -> list[Completion]:
        """One request for prompts that share their settings. With `top_k`, all write `max_tokens`, to stay together."""

    @abstractmethod
    async def speculate(self, request: GenerateRequest) -> tuple[Completion, int]:
        """With the count of steps."""

    async def score(self, batch: Sequence[ScoreRequest], top_k: int) -> list[Logprobs]:
        raise NoVerdict(str(self.scoring_obstacle))

    @staticmethod
    def is_backend(asked: str, seen: str) -> bool:
        return asked.lower() == seen.lower()

    @cached_property
    def files(self) -> ModelFiles | None:
        return self._hub_files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.file_tokenizer

    @cached_property
    def file_tokenizer(self) -> FileTokenizer:
        other = self.target.server.tokenizer
        return FileTokenizer(ModelFiles(other, None) if other else self._hub_files)

    @cached_property
    def end_tokens(self) -> set[int]:
        end = self.file_tokenizer.end_token
        return self._hub_files.end_tokens | (set() if end is None else {end})

    @cached_property
    def _hub_files(self) -> ModelFiles:
        if self.target.model != SERVED_MODEL:
            return ModelFiles(self.target.model, self.target.revision)
        try:
            return ModelFiles(str(self.facts.model), self.target.revision)
        except UsageError as error:
            way_out = "Name its hub id or a folder with its tokenizer with --model."
            raise UsageError(
                f"The server has {self.facts.model}, which cannot be found from here. {way_out}"
            ) from error


def flags(pairs: dict[str, Any]) -> list[str]:
    """A flag with None or False is left out, and one with True stands alone."""
    given = {flag: value for flag, value in pairs.items() if value not in (None, False)}
    return [word for flag, value in given.items() for word in ([flag] if value is True else [flag, str(value)])]


def several(ranks: int) -> int | None:
    return ranks if ranks > 1 else None


def chosen_quant(target: Target) -> str | None:
    return None if target.quant == "none" else target.quant


def stops(request: GenerateRequest) -> list[str]:
    """A server cannot be told that a stop string counts only after the reasoning."""
    return [] if request.stop_after else list(request.stop[:MAX_STOPS])


def sampling(request: GenerateRequest, seed_field: str = "seed") -> dict[str, Any]:
    settings = request.sampling
    if settings is None:
        return {"temperature": 0.0}
    return {"temperature": settings.temperature, "top_p": settings.top_p, seed_field: settings.seed % 2**31}


def in_order(choices: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    by_index = {choice["index"]: choice for choice in choices}
    return [by_index[index] for index in range(count)]
