"""The lm-eval model class for an engine that takes text."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from moecheck.checks.protocol import SENT_AS
from moecheck.checks.tasks.model import Answer, EngineLM
from moecheck.engines.protocol import ChatPrompt, GenerateRequest, TakesText
from moecheck.errors import Unsupported

CHARACTERS_A_TOKEN = 4


class TextLM(EngineLM):
    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """lm-eval wants a string, so the messages travel through it as JSON."""
        if not add_generation_prompt:
            raise Unsupported("the task starts the assistant's reply, and the OpenAI API cannot continue one")
        return json.dumps(chat_history, ensure_ascii=False)

    def encode_ahead(self, texts: Sequence[str]) -> None:
        """The server does."""

    def prompt_settings(self) -> dict[str, Any]:
        return {SENT_AS: cast(TakesText, self._engine).sent_as(self._settings.chat)}

    def first_tokens(self, text: str, count: int) -> str:
        return text[: count * CHARACTERS_A_TOKEN]

    def look_for_nan(self, request: GenerateRequest) -> None:
        """It is out of sight."""

    def describe(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """A server's count of tokens includes what it wrote past a stop string."""
        return {"characters": len(answers[0].text)}

    def _with_prompt(self, request: GenerateRequest, context: str) -> GenerateRequest:
        if self._settings.chat:
            return replace(request, text=ChatPrompt(json.loads(context), self._recipe.chat_template_args))
        return replace(request, text=context)

    def _without_special_tokens(self, text: str) -> str:
        return text
