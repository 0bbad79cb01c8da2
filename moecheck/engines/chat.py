"""What every tokenizer must do alike, so that one engine's baseline can judge another."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from moecheck.errors import UsageError, describe

# Some chat templates (Granite's, Llama's) write today's date into the prompt; a baseline would last one day.
# transformers passes only plain data to a template, so the clock is replaced by a macro in the template's own language.
PINNED_DATE = date(2025, 1, 15)
DIRECTIVES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTxXyYzZ", "-d", "-m")]


def clock_stopped_on(day: date) -> str:
    replacements = "".join(f"|replace('{code}', '{day.strftime(code)}')" for code in DIRECTIVES)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n"


def fingerprint(vocabulary: Mapping[str, int]) -> str:
    return hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode()).hexdigest()[:16]


def without(special_tokens: Sequence[str], text: str) -> str:
    for token in special_tokens:
        text = text.replace(token, "")
    return text


def render_chat(
    template: str | None,
    messages: Sequence[Mapping[str, str]],
    arguments: Mapping[str, Any],
    special_tokens: Mapping[str, Any],
    day: date = PINNED_DATE,
) -> str:
    # This module of transformers needs no torch, though its tokenizer classes do.
    from transformers.utils.chat_template_utils import render_jinja_template

    if not template:
        raise UsageError("The recipe asks for chat, but this model has no chat template. Set 'chat: false'.")
    try:
        (text,), _ = render_jinja_template(
            [list(messages)],
            chat_template=clock_stopped_on(day) + template,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            **{**special_tokens, **arguments},
        )
    except Exception as error:  # a template can raise anything
        raise UsageError(f"The chat template failed ({describe(error)}). Check chat_template_args.") from error
    return text
