"""What differs between servers: their flags, requests, replies and log lines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from moecheck.agent_client.folder import Plugin
from moecheck.config.target import SERVED_MODEL, Target
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.protocol import GenerateRequest, Logprobs, ScoreRequest, Tokenizer
from moecheck.engines.server.client import Client
from moecheck.engines.server.facts import Facts
from moecheck.engines.server.replies import Completion
from moecheck.engines.server.tokenizer import FileTokenizer
from moecheck.errors import NoVerdict, UsageError
from moecheck.formats.names import StoredFormat

MAX_STOPS = 4  # vLLM refuses more; the rest are cut from the reply
OPTIONS_FILE = "{options}"  # in a command, where the path of the options' file goes
WITH_AN_AGENT = frozenset({"inject", "random_weights"})  # the target's fields that need one
TRY_OPENAI = "\nIf the server is only OpenAI-compatible, or you have only its URL, use `moecheck run --engine openai`."
OWN_CHAT_FORMATS = ("gpt_oss", "deepseek_v32", "deepseek_v4", "kimi_k3", "qwen4", "hy_v4", "inkling", "ernie5_5")
NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True)
class ServedModel:
    files: ModelFiles
    tokenizer: FileTokenizer


class Dialect(ABC):
    program: ClassVar[tuple[str, ...]]
    api_key_env: ClassVar[str]
    checked_version: ClassVar[str | None]  # the newest release whose log is known
    log_start: ClassVar[str | None]  # in the first lines of each start, since a log may hold several
    log_keywords: ClassVar[tuple[str, ...]]  # `read_log` gets only the lines that have one
    scoring_unsupported_reason: ClassVar[str | None] = None
    scores_in_one_request: ClassVar[bool] = False
    neutral: ClassVar[dict[str, float]]  # sampling settings, which the model's or the server's defaults would decide
    plugin: ClassVar[Plugin | None] = None  # that carries the agent
    memory_flag: ClassVar[str | None] = None  # for the share of each GPU that it takes
    cut_audit_args: ClassVar[tuple[str, ...]] = ()  # for a server of a few layers that only the audit uses
    takes: ClassVar[frozenset[str]]  # the target's fields that have a flag here

    def __init__(self, target: Target, client: Client, model: ServedModel | None) -> None:
        self.target, self.client, self._named_model = target, client, model
        self.cache_salt: str | None = None  # requests share cached prefixes only with those of the same salt
        self.facts = client.run(self.describe)

    @staticmethod
    def load_model(target: Target) -> ServedModel | None:
        """Called before the server starts, which can take half an hour. None if the server must say what it has."""
        if target.model == SERVED_MODEL:
            return None
        return _with_tokenizer(ModelFiles(target.model, target.revision, target.architecture), target)

    @classmethod
    def key_variables(cls, url: str) -> list[str]:
        """Where to look for the API key, after moecheck's own variable."""
        return [cls.api_key_env]

    @staticmethod
    def client_url(url: str) -> str:
        return url

    @staticmethod
    @abstractmethod
    def arguments(target: Target) -> list[str]: ...

    @staticmethod
    def options(target: Target) -> dict[str, Any]:
        """The content of OPTIONS_FILE."""
        if target.server.options:
            raise UsageError(f"Only trtllm takes server.options. Give {target.engine} its flags under server.args.")
        return {}

    @staticmethod
    def default_env(target: Target) -> dict[str, str]:
        """For a server that moecheck starts. The recipe's own variables win."""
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
        raise NoVerdict(str(self.scoring_unsupported_reason))

    def api_path(self, endpoint: str) -> str:
        return f"/v1{endpoint}"

    def api_fields(self, endpoint: str, cache_key: str) -> dict[str, Any]:
        """For a request to an OpenAI-style endpoint, wherever it does not have them itself."""
        return {"model": self.facts.name or self.facts.model, "temperature": 1.0, **self.neutral}

    def has_own_chat_format(self) -> bool:
        """Whether servers render this model's chats with code of their own, and not with the checkpoint's template."""
        is_mistral = bool(self.files and self.files.path("tekken.json"))
        return is_mistral or self.config.get("model_type", "").startswith(OWN_CHAT_FORMATS)

    @staticmethod
    def is_backend(asked: str, seen: str) -> bool:
        return asked.lower() == seen.lower()

    @staticmethod
    def backend_of_kernel(name: str) -> str | None:
        """Of a kernel as the agent names it."""
        return None

    @property
    def files(self) -> ModelFiles | None:
        return self.model.files

    @property
    def config(self) -> dict[str, Any]:
        return self.files.config if self.files else {}

    @property
    def stored(self) -> StoredFormat:
        return self.files.stored if self.files else StoredFormat()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.model.tokenizer

    @cached_property
    def end_tokens(self) -> set[int]:
        end = self.model.tokenizer.end_token
        return self.model.files.end_tokens | (set() if end is None else {end})

    @cached_property
    def model(self) -> ServedModel:
        if self._named_model:
            return self._named_model
        try:
            files = ModelFiles(str(self.facts.model), self.target.revision, self.target.architecture)
        except UsageError as error:
            way_out = "Name its hub id or a folder with its tokenizer with --model."
            raise UsageError(
                f"The server has {self.facts.model}, which cannot be found from here. {way_out}{TRY_OPENAI}"
            ) from error
        return _with_tokenizer(files, self.target)


def _with_tokenizer(files: ModelFiles, target: Target) -> ServedModel:
    other = target.server.tokenizer
    return ServedModel(files, FileTokenizer(ModelFiles(other, None) if other else files))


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
    return settings.model_dump(exclude={"seed"}, exclude_none=True) | {seed_field: settings.seed % 2**31}


def in_order(choices: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    by_index = {choice["index"]: choice for choice in choices}
    return [by_index[index] for index in range(count)]
