"""A process that moecheck started, with everything that it starts in turn. None of them outlives moecheck."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import psutil

SECONDS_TO_STOP = 10
# Each line names the process groups of the moment. Its input ends when moecheck does, even by kill -9.
WATCHDOG = 'while read -r line; do groups=$line; done; for group in $groups; do kill -s KILL -- "-$group"; done'


class Process(Protocol):
    pid: int

    def poll(self) -> int | None:
        """Its exit code, or minus the signal that ended it. None while it runs."""


class Family:
    def __init__(self, leader: Process) -> None:
        """`leader` starts a session of its own, so Ctrl-C reaches only moecheck, which then stops it."""
        self.leader = leader
        self._members: set[psutil.Process] = set()
        self._groups: set[int] = set()
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.has_exited()

    @property
    def is_killed(self) -> bool:
        return self._watchdog.returncode is not None

    def has_exited(self) -> bool:
        """Whether the leader has. Also notes its descendants, which can be found only while it lives."""
        has_exited = self.leader.poll() is not None
        if not has_exited:
            with suppress(psutil.Error):
                leader = psutil.Process(self.leader.pid)
                self._members |= {leader, *leader.children(recursive=True)}
        self._members = set(filter(_is_alive, self._members))
        self._update_watchdog()
        return has_exited

    def wait(self, seconds: float) -> None:
        """For the leader to end."""
        _wait_until(lambda: self.leader.poll() is not None, seconds)

    def stop(self) -> None:
        """Asks every member to end, and then kills what is left."""
        try:
            self.has_exited()
            self._signal(signal.SIGTERM)
            _wait_until(self._is_gone, SECONDS_TO_STOP)
        finally:
            self.kill()

    def stop_from_the_top(self) -> None:
        """Asks the leader alone, which ends its own servers and ranks in order, and then kills what is left."""
        try:
            if not self.has_exited():
                os.kill(self.leader.pid, signal.SIGTERM)
                self.wait(SECONDS_TO_STOP)
        finally:
            self.kill()

    def kill(self) -> None:
        if self.is_killed:
            return
        self.has_exited()
        self._signal(signal.SIGKILL)
        self._watchdog.communicate()
        _wait_until(self._is_gone, SECONDS_TO_STOP)

    def _update_watchdog(self) -> None:
        groups = {self.leader.pid}
        for member in self._members:
            with suppress(OSError):
                groups.add(os.getpgid(member.pid))
        groups.discard(os.getpgrp())  # a leader is still in this group just after its fork
        if groups != self._groups and self._watchdog.stdin:
            self._groups = groups
            with suppress(OSError, ValueError):
                self._watchdog.stdin.write(f"{' '.join(map(str, groups))}\n".encode())

    def _signal(self, number: signal.Signals) -> None:
        if self.is_killed:  # its numbers may be others' by now
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, number)
        for member in self._members:
            with suppress(psutil.Error):
                member.send_signal(number)

    def _is_gone(self) -> bool:
        return self.leader.poll() is not None and not any(map(_is_alive, self._members))


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
