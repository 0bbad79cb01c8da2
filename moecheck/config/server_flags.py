"""--server-arg and --server-env, which add to `target.server`. No message repeats a value: it may be secret."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from moecheck.config.recipe import Recipe
from moecheck.config.target import LOCAL_ENGINE, OPENAI_ENGINE, ServerSettings, Target
from moecheck.errors import UsageError

SERVER_FLAGS = {"server_args": "--server-arg", "server_env": "--server-env"}
HIDDEN = "***"  # in the place of a secret
VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
BEFORE_JSON = re.compile(r"""(?:-[\w.+-]+=)?(?=\{|\[\s*["{])""")
SHELL_WORD = re.compile(r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.DOTALL)


def starts_a_server(target: Target) -> bool:
    return not target.url and target.engine not in (LOCAL_ENGINE, OPENAI_ENGINE)


def with_server_flags(recipe: Recipe, flags: Mapping[str, Any]) -> Recipe:
    given = [flag for name, flag in SERVER_FLAGS.items() if flags.get(name)]
    if not given:
        return recipe
    _require_a_start(recipe.target, given[0])
    args = [word for argument in flags.get("server_args") or [] for word in split_argument(argument)]
    env = dict(map(_split_variable, flags.get("server_env") or []))
    if any(HIDDEN in (word, word.partition("=")[2]) for word in [*args, *env.values()]):
        raise UsageError(f"{HIDDEN} stands for a secret that a report left out. Put the real value in its place.")
    server = extended(recipe.target.server, ServerSettings(args=args, env=env))
    return recipe.model_copy(update={"target": recipe.target.model_copy(update={"server": server})})


def extended(server: ServerSettings, more: ServerSettings) -> ServerSettings:
    """Its arguments come last, where a server lets them win. Its variables and other keys replace their namesakes."""
    added = {"args": [*server.args, *more.args], "env": server.env | more.env}
    return server.model_copy(update=more.model_dump(exclude_unset=True) | added)


def split_argument(argument: str) -> list[str]:
    """One that starts with a flag is split as a shell would, but JSON keeps its spaces and quotes."""
    if not argument.lstrip().startswith("-"):
        return [argument]
    words, rest = [], argument
    while rest := rest.lstrip():
        word, rest = _first_word(rest)
        words.append(word)
    return words


def _first_word(text: str) -> tuple[str, str]:
    """And the text after it."""
    way_out = "Correct it, or give the flag and its value each a --server-arg of its own."
    if flag := BEFORE_JSON.match(text):
        try:
            _, end = json.JSONDecoder().raw_decode(text, flag.end())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"A --server-arg has a value that starts like JSON, and is not. {way_out}") from error
        return text[:end], text[end:]
    if not (word := SHELL_WORD.match(text)):
        raise UsageError(f"A --server-arg has a quote that is not closed, or ends in a backslash. {way_out}")
    return "".join(shlex.split(word[0])), text[word.end() :]


def _split_variable(setting: str) -> tuple[str, str]:
    if not (match := VARIABLE.fullmatch(setting)):
        raise UsageError("--server-env takes NAME=VALUE, such as VLLM_USE_DEEP_GEMM=1. Repeat it for each variable.")
    return match[1], match[2]


def _require_a_start(target: Target, flag: str) -> None:
    """A flag that would change nothing must not pass for one that was tested."""
    if starts_a_server(target):
        return
    problem = f"{flag} is for a server that moecheck starts"
    if target.engine == OPENAI_ENGINE:
        raise UsageError(f"{problem}, and --engine openai starts none. Set it where the server is started.")
    if target.url:
        raise UsageError(
            f"{problem}, and the one at the URL is running. Set it where that is started, or drop the URL."
        )
    raise UsageError(f"{problem}, and transformers runs in this process. Drop it, or add --engine.")
