"""OpenAI-style requests as people log them: alone, beside their responses, or in the batch API's form."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from moecheck.config.rows import Row, read_rows
from moecheck.errors import UsageError

MAX_REQUESTS = 1024
REQUEST_KEYS = ("request", "body", "request_body")
RESPONSE_KEYS = ("response", "response_body")
# Of the log, or of another server. moecheck asks for one reply, and for no logprobs.
NOT_SENT = {
    *("id", "custom_id", "request_id", "rid", "timestamp", "created", "metadata", "user", "store", "service_tier"),
    *("model", "n", "best_of", "echo", "logprobs", "top_logprobs", "prompt_logprobs", "cache_salt", "extra_key"),
    *RESPONSE_KEYS,
}
FORMS = "Give one OpenAI-style request a line: by itself, under 'request' beside its 'response', or under 'body'."


class Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None


class Body(BaseModel):
    """The fields that moecheck reads. The server judges the rest."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    messages: list[Message] | None = Field(None, min_length=1)
    prompt: str | list[NonNegativeInt] | None = Field(None, min_length=1)
    tools: list[dict[str, Any]] | None = None
    max_tokens: PositiveInt | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = 0
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = Field(1.0, gt=0)
    chat_template_kwargs: dict[str, Any] = {}


@dataclass(frozen=True)
class LoggedRequest:
    name: str  # where it stands in the file. Its own id may be private
    body: dict[str, Any]
    response: dict[str, Any] | None = None  # its first choice


def read_requests(path: Path) -> list[LoggedRequest]:
    rows = list(islice(read_rows(path), 2 * MAX_REQUESTS + 1))
    # The batch API answers in a file of its own, which may have been appended.
    results = [row for row in rows if _is_batch_result(row)]
    answers = {str(row.get("custom_id")): row for row in results}
    requests = [each for row in rows if not _is_batch_result(row) for each in _requests(row, answers)]
    if len(requests) > MAX_REQUESTS or len(results) > MAX_REQUESTS:
        raise UsageError(f"{path} has over {MAX_REQUESTS:,} requests, which is the limit. Keep those that went wrong.")
    if not requests:
        raise UsageError(f"{path} has the batch API's results, and none of its requests. Join both files into one.")
    return requests


def is_text_only(body: dict[str, Any]) -> bool:
    contents = [message.get("content") for message in body.get("messages", [])]
    return all(part.get("type") == "text" for content in contents if isinstance(content, list) for part in content)


def _is_batch_result(row: Row) -> bool:
    has_request = any(row.get(key) for key in (*REQUEST_KEYS, "messages", "prompt"))
    return bool(row.column("custom_id") and row.column("response")) and not has_request


def _requests(row: Row, answers: dict[str, Row]) -> Iterator[LoggedRequest]:
    """One for each prompt."""
    stated = _part(row, REQUEST_KEYS) or row.fields
    body = {key: value for key, value in stated.items() if key not in NOT_SENT and value is not None}
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if ("messages" in body) == ("prompt" in body):
        raise row.error(f"needs either 'messages' or a 'prompt'. {FORMS}")
    response = _part(answers.get(str(row.get("custom_id")), row), RESPONSE_KEYS) or {}
    listed = response.get("choices")
    choices = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    prompts = body.get("prompt")
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        yield LoggedRequest(row.position, _validated(body, row), next(iter(choices), None))
        return
    for index, prompt in enumerate(prompts):
        choice = choices[index] if len(choices) == len(prompts) else None
        yield LoggedRequest(f"{row.position}, prompt {index + 1}", _validated(body | {"prompt": prompt}, row), choice)


def _part(row: Row, keys: tuple[str, ...]) -> dict[str, Any] | None:
    """It may be JSON in a string, and may have the HTTP message's own fields around its body."""
    part = next((row.get(key) for key in keys if row.get(key)), None)
    for _ in range(2):
        if isinstance(part, str):
            part = _parsed(part)
        if not (isinstance(part, dict) and "body" in part):
            break
        part = part["body"]
    return part if isinstance(part, dict) else None


def _parsed(text: str) -> Any:
    """A response that is no JSON is the reply's text."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"choices": [{"text": text}]}


def _validated(body: dict[str, Any], row: Row) -> dict[str, Any]:
    try:
        Body.model_validate(body)
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except ValidationError as error:
        problem = error.errors()[0]
        raise row.error(f"has a bad '{problem['loc'][0]}': {problem['msg']}. Correct it, or remove the row.") from error
    except (ValueError, TypeError) as error:
        raise row.error("holds NaN, or half of a character, which no server takes. Remove the row.") from error
    return body
