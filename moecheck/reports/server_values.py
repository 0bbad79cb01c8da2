"""The values of --server-arg and --server-env, as a report's command has them."""

import os.path
import re
import shlex
from collections.abc import Callable

from moecheck.config.server_flags import HIDDEN, SERVER_FLAGS, VARIABLE, split_argument
from moecheck.engines.server.redaction import masked_args, masked_value
from moecheck.errors import UsageError

# Also inside a list of paths, or JSON. The group is its first folder.
PATH = re.compile(r"""(?<![\w./*-])(/[^\s/:,"']+)[^\s:,"']*""")


class ServerValues:
    """Give it a command's values in their order, since a secret may follow its flag in the next one."""

    def __init__(self, key_variable: str | None, portable_path: Callable[[str], str]) -> None:
        self._key_variable, self._portable_path = key_variable, portable_path
        self._words: list[str] = []

    def takes(self, flag: str) -> bool:
        return flag in SERVER_FLAGS.values()

    def portable(self, flag: str, value: str) -> str:
        if flag == "--server-env":
            return self._variable(value)
        return self._argument(value)

    def _variable(self, setting: str) -> str:
        if not (match := VARIABLE.fullmatch(setting)):
            return HIDDEN
        name, value = match.groups()
        if name == self._key_variable:
            return f"{name}={HIDDEN}"
        return f"{name}={PATH.sub(self._path, masked_value(name, value))}"

    def _argument(self, argument: str) -> str:
        try:
            words = split_argument(argument)
        except UsageError:  # the command is shown with that refusal too
            return HIDDEN
        earlier = len(self._words)
        self._words += words
        shown = [PATH.sub(self._path, word) for word in masked_args(self._words)[earlier:]]
        if shown == words:
            return argument
        if not shown[0].startswith("-"):
            return shown[0]
        return " ".join(map(_quoted, shown))

    def _path(self, match: re.Match[str]) -> str:
        if not os.path.isdir(match[1]):  # noqa: PTH112 (Path's raises on long names)
            return match[0]  # such as /v1
        path = self._portable_path(match[0])
        return path if "/" in path else f"./{path}"  # LD_PRELOAD would search for a bare name


def _quoted(word: str) -> str:
    """For `split_argument`, which expands no asterisk."""
    return shlex.quote(word) if re.search(r"""[\s'"\\{]|^$""", word) else word
