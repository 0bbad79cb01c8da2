"""A server that moecheck started, with everything that it starts in turn."""

import os
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from moecheck.errors import NoVerdict
from moecheck.supervision.family import Family

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


class ServerProcess:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        # Without the fault handler, a worker that aborts leaves no more in the log than one that was killed.
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **env}
        search_path = environment.get("PATH", os.defpath)
        if not (program := shutil.which(Path(command[0]).expanduser(), path=search_path)):
            raise NoVerdict(
                f"{command[0]} is not installed, or not on PATH. "
                "Name it under target.server.command in a recipe, or attach to a running one: `moecheck run --url URL`."
            )
        # A server in another venv looks for its compilers and helpers beside itself.
        environment["PATH"] = f"{Path(program).absolute().parent}{os.pathsep}{search_path}"
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    [program, *command[1:]],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise NoVerdict(f"Cannot start {command[0]}: {error.strerror}.") from error
        self._family = Family(process)

    def has_exited(self) -> bool:
        return self._family.has_exited()

    def exit_code(self) -> int | None:
        return self._family.leader.poll()

    def stop(self) -> None:
        self._family.stop()
