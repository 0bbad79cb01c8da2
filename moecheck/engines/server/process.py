"""A server that moecheck started, with everything that it starts in turn."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from moecheck.errors import NoVerdict

LOOPBACK = "127.0.0.1"
SECONDS_TO_LEAVE = 10
# Its read ends when moecheck does, even by kill -9.
WATCHDOG = 'read _; kill -s KILL -- "-$0"'


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


class ServerProcess:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", **env}
        search_path = environment.get("PATH", os.defpath)
        if not (program := shutil.which(Path(command[0]).expanduser(), path=search_path)):
            raise NoVerdict(
                f"{command[0]} is not installed, or not on PATH. "
                "Name it under target.server.command in a recipe, or attach to a running server with --url."
            )
        # A server in another venv looks for its compilers and helpers beside itself.
        environment["PATH"] = f"{Path(program).absolute().parent}{os.pathsep}{search_path}"
        with log.open("wb") as output:
            try:
                self._process = subprocess.Popen(
                    [program, *command[1:]],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise NoVerdict(f"Cannot start {command[0]}: {error.strerror}.") from error
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._family: set[psutil.Process] = set()

    def has_exited(self) -> bool:
        """Also notes the workers: one that has left the group can be found only while its parent lives."""
        if self._process.poll() is not None:
            return True
        with suppress(psutil.Error):
            leader = psutil.Process(self._process.pid)
            self._family |= {leader, *leader.children(recursive=True)}
        return False

    def stop(self) -> None:
        try:
            self.has_exited()
            self._signal(signal.SIGTERM)
            self._wait()
        finally:
            self._signal(signal.SIGKILL)
            self._watchdog.communicate()
            self._process.wait()
            self._wait()

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
        for member in self._family:
            with suppress(psutil.Error):
                member.send_signal(number)

    def _wait(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_LEAVE
        while any(map(_is_alive, self._family)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
