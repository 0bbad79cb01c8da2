"""The private folder from which a server loads its agent, and in which that opens its sockets. This needs no torch."""

import os
import shutil
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from moecheck.config.files import PACKAGE
from moecheck.errors import AgentError

NAME = "moecheck_agent"
STATUS_FILE = "status"
MAX_STATUS_LENGTH = 400


@dataclass(frozen=True)
class Plugin:
    """How an engine loads other people's code into its workers."""

    module: str  # of `moecheck/agents`
    group: str  # of entry points
    allow_list: str  # the variable that, if it is set, names the only plugins to load


PLUGINS = {
    "vllm": Plugin("vllm", "vllm.general_plugins", "VLLM_PLUGINS"),
    "sglang": Plugin("sglang", "sglang.srt.plugins", "SGLANG_PLUGINS"),
}


@dataclass(frozen=True)
class AgentFolder:
    path: Path
    plugin: Plugin

    def install(self) -> None:
        """As a distribution, which is all that an entry point needs."""
        info = self.path / f"{NAME}-0.dist-info"
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.path.stat().st_uid != os.getuid() or self.path.stat().st_mode & 0o077:
                raise AgentError(f"the agent's folder, {self.path.name}, is open to other users: remove it")
            for part in (info, self.path / NAME):
                part.mkdir(exist_ok=True)
            for source in (PACKAGE / "agents").glob("*.py"):
                shutil.copyfile(source, self.path / NAME / source.name)
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {NAME}\nVersion: 0\n", encoding="utf-8")
            entry = f"[{self.plugin.group}]\n{NAME} = {NAME}.{self.plugin.module}:load\n"
            (info / "entry_points.txt").write_text(entry, encoding="utf-8")
        except OSError as error:
            raise AgentError(f"the agent's folder cannot be written ({error.strerror})") from error

    def settings(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What a server's environment needs."""
        settings = {"PYTHONPATH": os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(self.path)]))}
        if (allowed := environment.get(self.plugin.allow_list)) is not None:
            settings[self.plugin.allow_list] = ",".join(filter(None, [allowed, NAME]))
        return settings

    def status(self) -> str | None:
        """Why the agent has not loaded, or nothing if it has. None: no server has come here."""
        path = self.path / STATUS_FILE
        if not path.exists():
            return None
        # At a word's end, so that no secret is cut in two before it is redacted.
        return textwrap.shorten(path.read_text(encoding="utf-8", errors="replace"), MAX_STATUS_LENGTH)

    def sockets(self) -> list[Path]:
        return sorted(self.path.glob("*.sock"))


def lasting_folder(url: str) -> tuple[Path, str]:
    """For a server that the user starts, and the same as a shell would write it."""
    name = f"moecheck/agent-{urlsplit(url).port or 80}"
    if cache := os.environ.get("XDG_CACHE_HOME"):
        return Path(cache, name), f"$XDG_CACHE_HOME/{name}"
    return Path.home() / ".cache" / name, f"~/.cache/{name}"
