"""From a target to the command that starts its server."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from moecheck.config.target import Target
from moecheck.engines.server.dialect import OPTIONS_FILE, Dialect
from moecheck.engines.server.process import LOOPBACK, free_port
from moecheck.errors import UsageError

EVERY_SERVER_TAKES = {"model", "engine", "url", "server_log", "server"}
WAYS_OUT = {
    "inject": "Faults can be injected on transformers, vLLM and SGLang only.",
    "random_weights": "The audit runs on transformers, vLLM and SGLang only.",
    "no_delegate": "That is for a kernel of your own on the transformers engine.",
    "device": "Choose devices with --server-env or --server-arg.",
}


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]
    options: dict[str, Any]
    url: str

    def command_in(self, folder: Path) -> list[str]:
        """Writes the options' file there."""
        path = folder / "options.yaml"
        path.write_text(yaml.safe_dump(self.options), encoding="utf-8")
        return [str(path) if word == OPTIONS_FILE else word for word in self.command]

    def as_shell(self) -> str:
        words = ["options.yaml" if word == OPTIONS_FILE else word for word in self.command]
        settings = [f"{name}={value}" for name, value in self.env.items()]
        lines = [f"printf %s {shlex.quote(yaml.safe_dump(self.options))} > options.yaml"] if self.options else []
        return "\n".join([*lines, shlex.join(["env", *settings, *words] if settings else words)])


def plan_launch(target: Target, dialect: type[Dialect]) -> Launch:
    server, port = target.server, free_port()
    # The address comes last, so that it holds whatever the recipe's arguments say.
    address = ["--host", LOOPBACK, "--port", str(port)]
    command = [*(server.command or dialect.program), *dialect.arguments(target), *server.args, *address]
    env = dialect.default_env(target) | server.env
    return Launch(command, env, dialect.options(target), f"http://{LOOPBACK}:{port}")


def require_usable(target: Target, dialect: type[Dialect]) -> None:
    """A flag that would change nothing must not pass for one that was tested."""
    for name in sorted(target.model_dump(exclude_defaults=True).keys() - EVERY_SERVER_TAKES - dialect.takes):
        way_out = WAYS_OUT.get(name, "Give the server's own flags with --server-arg, or under target.server.args.")
        raise UsageError(f"--{name.replace('_', '-')} does not apply to {target.engine}. {way_out}")
    if target.server.kernels and not (dialect.plugin and target.server.agent):
        raise UsageError("Only an agent sees kernels: target.server.kernels needs vLLM or SGLang, and agent: true.")
    if target.server_log and not target.url:
        raise UsageError("--server-log goes with --url. The log of a server that moecheck starts is kept anyway.")
