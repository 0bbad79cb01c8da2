"""What `trace` and `serving` make their prompts of: the package's texts, and the user's logged requests."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moecheck.config.files import PACKAGE, read_records
from moecheck.config.recipe import Recipe
from moecheck.config.requests import LoggedRequest, read_requests
from moecheck.engines.protocol import Tokenizer, Tokens


def articles() -> list[str]:
    return [record["article"] for record in read_records(PACKAGE / "data/articles.jsonl")]


def text() -> str:
    probes = [record["text"] for record in read_records(PACKAGE / "data/probes.jsonl") if "text" in record]
    return "\n\n".join([*articles(), *probes])


def logged_requests(recipe: Recipe) -> list[LoggedRequest]:
    return read_requests(Path(recipe.serving.requests)) if recipe.serving.requests else []


def prompt_tokens(body: Mapping[str, Any], tokenizer: Tokenizer) -> Tokens:
    """Of an OpenAI-style request. Raises UsageError if the chat template does not take it."""
    if "messages" not in body:
        prompt = body["prompt"]
        return tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    chat = tokenizer.render_chat(for_template(body["messages"]), template_arguments(body))
    return tokenizer.encode(chat, add_special_tokens=False)


def template_arguments(body: Mapping[str, Any]) -> dict[str, Any]:
    tools = {"tools": body["tools"]} if body.get("tools") else {}
    return {**body.get("chat_template_kwargs", {}), **tools}


def for_template(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """As servers hand them over: the content as one text, and a tool call's arguments as an object."""
    plain = [{**message, "content": content_of(message)} for message in messages]
    for message in plain:
        if message.get("tool_calls"):
            message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    return plain


def content_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(str(part.get("text", "")) for part in content)


def _with_parsed_arguments(call: Any) -> Any:
    try:
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    except (KeyError, TypeError, ValueError):
        return call
