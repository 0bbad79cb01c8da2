"""What must hold around the model: the prompt that a chat becomes, the text that tokens become, and a tool call."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from os.path import commonprefix
from typing import Any

from moecheck.checks import corpus
from moecheck.compare.draws import Draw
from moecheck.engines.traffic import ChatTokenizer, Reply, Request
from moecheck.errors import UsageError

SHOWN = 60
MAX_CHARACTERS_A_TOKEN = 10  # on average, in English
LOOKS_LIKE_CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|</s>|\[/?INST\]")
TIME_OF_DAY = re.compile(r"\d\d:\d\d(:\d\d)?")
# Servers strip space, and each has its own way with part of a character.
NOT_COMPARED = re.compile(r"[\s\ufffd]")
MAX_BYTES_A_CHARACTER = 4
MAX_MARKUP = 64  # characters that a reasoning parser may take out, beside control tokens
PLAIN_ROLES = ("system", "user", "assistant")
FIELDS_OF_A_PLAIN_CHAT = {
    *Draw.__dataclass_fields__,
    *("messages", "chat_template_kwargs", "max_tokens", "seed", "stop", "stream", "stream_options"),
}


@dataclass(frozen=True)
class Problem:
    message: str  # with no text of the request's or the reply's
    found: str = ""
    expected: str = ""


@dataclass(frozen=True)
class Template:
    tokenizer: ChatTokenizer
    source: str | None  # in the place of the checkpoint's
    is_binding: bool  # if not, the server may frame the messages in its own way

    def renderings(self, body: Mapping[str, Any]) -> list[str]:
        """Today's first. The server may be in another time zone. None, if the template does not take the chat."""
        messages, arguments = corpus.for_template(body["messages"]), corpus.template_arguments(body)
        days = [date.today() + timedelta(offset) for offset in (0, -1, 1)]
        try:
            return [self.tokenizer.render_chat_on(day, messages, arguments, self.source) for day in days]
        except UsageError:
            return []


def prompt_problem(request: Request, reply: Reply, template: Template | None, is_logged: bool) -> Problem | None:
    if template is None or not reply.prompt_tokens:
        return None if is_logged else _too_few_tokens(request, reply)
    prompt, renderings = template.tokenizer.decode(reply.prompt_tokens), template.renderings(request.body)
    for name, part in _parts(request.body):
        # A template may itself leave a part out, as many do with earlier reasoning.
        is_due = _contains(renderings[0], part) if renderings else not is_logged
        if is_due and not _contains(prompt, part):
            return Problem(f"The server's prompt lacks {name}", prompt, next(iter(renderings), ""))
    if not (renderings and template.is_binding and _is_plain_chat(request.body)):
        return None
    tokenizer = template.tokenizer
    expected = [tokenizer.encode(text, add_special_tokens=False) for text in renderings]
    if reply.prompt_tokens in expected:
        return None
    texts = [tokenizer.decode(tokens) for tokens in expected]
    if prompt in texts:
        return Problem("The server's prompt has the template's text, but other tokens than the tokenizer gives", prompt)
    if TIME_OF_DAY.sub("", prompt) in [TIME_OF_DAY.sub("", text) for text in texts]:
        return None
    return Problem("The server's prompt is not the chat template applied to the messages", prompt, texts[0])


def text_problem(request: Request, reply: Reply, tokenizer: ChatTokenizer | None, is_logged: bool) -> Problem | None:
    """With a tokenizer, the text is compared with the reply's tokens, and else with those of its logprobs."""
    if reply.finish is None and request.body.get("stream"):
        return Problem("A stream ended with no finish_reason", reply.text)
    if "tools" in request.body or request.body.get("skip_special_tokens") is False:
        return None
    if tokenizer and tokenizer.decode(reply.prompt_tokens[-MAX_BYTES_A_CHARACTER:]).endswith("\ufffd"):
        return None  # the prompt ends inside a character, and vLLM then repeats some of it
    text = reply.reasoning + reply.text
    if tokenizer and reply.tokens:
        whole = tokenizer.decode(reply.tokens[:-1])  # the last may be the end token
        expected = tokenizer.decode(_without_controls(reply.tokens, tokenizer))
        leaked = [token for token in tokenizer.control_tokens if token in text and token not in expected]
    else:
        whole = "".join(reply.pieces)
        expected = LOOKS_LIKE_CONTROL_TOKEN.sub("", whole)
        leaked = [] if is_logged else LOOKS_LIKE_CONTROL_TOKEN.findall(text)
    if leaked:
        return Problem(f"The text of a reply has the control token {leaked[0]}", text, expected)
    if reply.tokens and tokenizer:
        is_right = _adds_up(
            reply, expected, is_cut=bool(request.body.get("stop")), has_markup=not expected.startswith(whole)
        )
    else:
        is_right = _has_its_pieces(reply, is_cut=bool(request.body.get("stop")))
    if is_right:
        return None
    what = "A stream does not add up to" if request.body.get("stream") else "The text of a reply is not"
    return Problem(f"{what} the tokens that the model wrote", text, expected)


def tool_problem(request: Request, reply: Reply, must_call: bool) -> Problem | None:
    """Only a forced call is the server's doing. `must_call`: this engine is known to force one."""
    if request.body.get("tool_choice", "auto") in ("auto", "none") or reply.finish == "length":
        return None
    if not reply.tool_calls:
        return Problem("A tool call was forced, and the reply has none", reply.text) if must_call else None
    schemas = {tool["name"]: tool.get("parameters") or {} for tool in _functions(request.body)}
    for call in reply.tool_calls:
        found = f"{call.name}({call.arguments})"
        if call.name not in schemas:
            return Problem("A forced tool call names no tool of the request's", found)
        try:
            arguments = json.loads(call.arguments or "{}")
        except ValueError:
            return Problem("The arguments of a forced tool call are no JSON", found)
        if not _fits(arguments, schemas[call.name]):
            return Problem("The arguments of a forced tool call do not fit its schema", found)
    return None


def around_difference(found: str, expected: str) -> tuple[str, str]:
    start = max(len(commonprefix([found, expected])) - SHOWN, 0)
    return found[start : start + 4 * SHOWN], expected[start : start + 4 * SHOWN]


def _is_plain_chat(body: Mapping[str, Any]) -> bool:
    """Servers each have their own way with tools, content parts, other roles and a reply that is to be continued."""
    messages = body["messages"]
    if body.keys() - FIELDS_OF_A_PLAIN_CHAT or messages[-1]["role"] != "user":
        return False
    return all(
        message.keys() == {"role", "content"} and message["role"] in PLAIN_ROLES and isinstance(message["content"], str)
        for message in messages
    )


def _fits(arguments: Any, schema: Mapping[str, Any]) -> bool:
    # They take a tenth of a second to import.
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        Draft202012Validator.check_schema(schema)
        # With an empty registry, no reference in a logged schema is fetched.
        return Draft202012Validator(schema, registry=Registry()).is_valid(arguments)
    except (SchemaError, Unresolvable):  # which is not the server's fault
        return True


def _functions(body: Mapping[str, Any]) -> list[dict[str, Any]]:
    functions = [tool.get("function") for tool in body.get("tools", [])]
    return [function for function in functions if isinstance(function, dict) and "name" in function]


def _parts(body: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What a prompt must hold, each with its name."""
    for number, message in enumerate(body["messages"], start=1):
        name = "the system message" if message["role"] == "system" else f"message {number}"
        yield name, corpus.content_of(message)
    if body.get("tool_choice") != "none":
        yield from (("a tool", str(function["name"])) for function in _functions(body))


def _contains(text: str, part: str) -> bool:
    return _compared(part) in _compared(text)


def _too_few_tokens(request: Request, reply: Reply) -> Problem | None:
    """For a server that only counts them."""
    if not any(message["role"] == "system" for message in request.body["messages"]):
        return None
    characters = sum(len(corpus.content_of(message)) for message in request.body["messages"])
    if 0 < reply.prompt_length < characters / MAX_CHARACTERS_A_TOKEN:
        counts = f"it counts {reply.prompt_length} tokens for {characters:,} characters"
        return Problem(f"The server's prompt lacks the system message: {counts}")
    return None


def _without_controls(tokens: list[int], tokenizer: ChatTokenizer) -> list[int]:
    controls = set(tokenizer.control_tokens)
    return [token for token in tokens if tokenizer.decode([token]) not in controls]


def _adds_up(reply: Reply, expected: str, is_cut: bool, has_markup: bool) -> bool:
    reasoning, text, whole = _compared(reply.reasoning), _compared(reply.text), _compared(expected)
    if reasoning + text == whole:
        return True
    if is_cut:
        return reasoning in whole and text in whole
    # vLLM holds back the text of the last tokens while they end inside a character.
    if expected.endswith("\ufffd") and whole.startswith(reasoning + text):
        return True
    if not (reasoning or has_markup):
        return False
    # A reasoning parser takes out its own markup, which need not be control tokens.
    return reasoning in whole and whole.endswith(text) and len(whole) - len(reasoning + text) in range(MAX_MARKUP)


def _has_its_pieces(reply: Reply, is_cut: bool) -> bool:
    """A piece may be part of a character, or be spelled as in the vocabulary, so only plain words count."""
    text, at = reply.reasoning + reply.text, 0
    words = [word for piece in reply.pieces[:-1] if (word := piece.strip()).isascii() and word.isalpha()]
    if is_cut or reply.reasoning:
        return True
    for word in words:
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True


def _compared(text: str) -> str:
    return NOT_COMPARED.sub("", text)
