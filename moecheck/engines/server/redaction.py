"""Keeping secrets and local paths out of whatever is shown or stored of a server."""

import json
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from moecheck.config.server_flags import HIDDEN
from moecheck.config.target import Target

SECRET_NAME = r"[\w-]*(?:api[_-]?key|secret|password|passwd|credential|[_-]key|(?<![a-z])token)(?![a-z])[\w-]*"
NAMES_A_SECRET = re.compile(SECRET_NAME, re.IGNORECASE)
# As servers log their arguments: api_key='...', 'hf_token': ['...'], Bearer ...
STATED_SECRET = re.compile(
    r"""((?:api[_-]key|hf[_-]token|password)['"]?\s*[=:]\s*\[?['"]|Bearer )[^'"\s]+""", re.IGNORECASE
)
ABSOLUTE_PATH = re.compile(r"(?<![\w./:-])(/[\w.+@-]+)(?:/[\w.+@=-]+)+")
SHORTEST_SECRET = 6  # anything shorter would blot out half of a log
SHORTEST_IN_A_REPLY = 12  # anything shorter may be a word or a number that the model wrote
SWITCH = re.compile(r"\d{0,5}|true|false", re.IGNORECASE)  # no secret, even under a name like PER_TOKEN_QUANT
URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)")


class Redactor:
    def __init__(self, target: Target) -> None:
        server = target.server
        words = [*(server.command or []), *server.args]
        flags = [*(word.partition("=")[::2] for word in words), *pairwise(words)]
        named = [*os.environ.items(), *server.env.items(), *(flag for flag in flags if flag[0].startswith("-"))]
        secrets = {
            value.strip() for name, value in named if NAMES_A_SECRET.fullmatch(name) or name == server.api_key_env
        }
        secrets.add(urlsplit(target.url or "").password or "")
        secrets = {spelling for secret in secrets for spelling in _spellings(secret)}
        self._secrets = sorted((secret for secret in secrets if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)

    def without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return STATED_SECRET.sub(rf"\1{HIDDEN}", text)

    def portable(self, text: str) -> str:
        return ABSOLUTE_PATH.sub(_shortened, self.without_secrets(text))


def masked_value(name: str, value: str) -> str:
    """That of a server's flag or variable, fit to be written down."""
    if NAMES_A_SECRET.fullmatch(name) and not SWITCH.fullmatch(value):
        return HIDDEN
    return URL_CREDENTIALS.sub(HIDDEN, Redactor(Target()).without_secrets(value))


def masked_args(words: Sequence[str]) -> list[str]:
    """A flag's values are all the words up to the next flag."""
    masked, flag = [], ""
    for word in words:
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            masked.append(flag + equals + masked_value(flag, value))
        else:
            masked.append(masked_value(flag, word))
    return masked


def without_key(reply: bytes, key: str) -> bytes:
    """Also without a start of it, since the server may have cut its own text short."""
    if len(key) < SHORTEST_IN_A_REPLY:
        return reply
    for spelling in sorted(_spellings(key), key=len, reverse=True):
        reply = reply.replace(spelling.encode(), HIDDEN.encode())
    if key[:SHORTEST_IN_A_REPLY].encode() in reply:
        for length in reversed(range(SHORTEST_IN_A_REPLY, len(key))):
            reply = reply.replace(key[:length].encode(), HIDDEN.encode())
    return reply


def _spellings(secret: str) -> set[str]:
    """As it is, and as JSON may have it."""
    escaped = json.dumps(secret)[1:-1]
    return {secret, escaped, escaped.replace("/", "\\/")}


def _shortened(match: re.Match[str]) -> str:
    """A path keeps its end, which is enough for a traceback. /v1/models is no path on disk, and stays."""
    return "/".join(["...", *match[0].split("/")[2:][-2:]]) if Path(match[1][:255]).is_dir() else match[0]
