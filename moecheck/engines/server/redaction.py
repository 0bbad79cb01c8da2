"""Keeping secrets and local paths out of whatever is shown or stored of a server."""

import os
import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from moecheck.config.target import Target

SECRET_NAME = r"[\w-]*(?:api[_-]?key|secret|password|passwd|credential|[_-]key|(?<![a-z])token)(?![a-z])[\w-]*"
NAMES_A_SECRET = re.compile(SECRET_NAME, re.IGNORECASE)
# As servers log their arguments: api_key='...', 'hf_token': ['...'], Bearer ...
STATED_SECRET = re.compile(
    r"""((?:api[_-]key|hf[_-]token|password)['"]?\s*[=:]\s*\[?['"]|Bearer )[^'"\s]+""", re.IGNORECASE
)
ABSOLUTE_PATH = re.compile(r"(?<![\w./:-])(/[\w.+@-]+)(?:/[\w.+@=-]+)+")
SHORTEST_SECRET = 6  # anything shorter would blot out half of a log
HIDDEN = "***"


class Redactor:
    def __init__(self, target: Target) -> None:
        server = target.server
        words = [*(server.command or []), *server.args]
        flags = [*(word.partition("=")[::2] for word in words), *pairwise(words)]
        named = [*os.environ.items(), *server.env.items(), *(flag for flag in flags if flag[0].startswith("-"))]
        secrets = {value for name, value in named if NAMES_A_SECRET.fullmatch(name) or name == server.api_key_env}
        secrets.add(urlsplit(target.url or "").password or "")
        self._secrets = sorted((secret for secret in secrets if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)

    def without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return STATED_SECRET.sub(rf"\1{HIDDEN}", text)

    def portable(self, text: str) -> str:
        return ABSOLUTE_PATH.sub(_shortened, self.without_secrets(text))


def _shortened(match: re.Match[str]) -> str:
    """A path keeps its end, which is enough for a traceback. /v1/models is no path on disk, and stays."""
    return "/".join(["...", *match[0].split("/")[2:][-2:]]) if Path(match[1][:255]).is_dir() else match[0]
