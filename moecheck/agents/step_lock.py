"""Keeps the agent's work apart from the engine's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class StepLock:
    """The engine has it while it works. A hold stops the engine before its next piece of work."""

    def __init__(self) -> None:
        self.steps = 0  # ranks that wait for each other count alike
        self.is_mid_step = False  # the engine has left with a step half done, and must come back to end it
        self._changed = threading.Condition()
        self._owner: int | None = None  # the engine's thread
        self._holds = self._waiting = 0
        self._may_pass = False

    def acquire(self) -> None:
        with self._changed:
            self._waiting += 1
            self._changed.wait_for(self._is_free)
            self._waiting -= 1
            self._owner, self._may_pass = threading.get_ident(), False

    def release(self) -> None:
        with self._changed:
            self._owner = None
            self._changed.notify_all()

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._owner == threading.get_ident():
            yield
            return
        self.acquire()
        try:
            yield
        finally:
            self.release()

    @contextmanager
    def held(self) -> Iterator[None]:
        """The engine may still be at work: see `wait_until_stopped`."""
        with self._changed:
            self._holds += 1
        try:
            yield
        finally:
            with self._changed:
                self._holds -= 1
                self._changed.notify_all()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        with self.held():
            self.wait_until_stopped(timeout=None)
            yield

    def wait_until_stopped(self, timeout: float | None, one_more: bool = False) -> bool:
        """Under a hold. `one_more` first lets a waiting engine do its next piece, which other ranks may be in."""
        with self._changed:
            self._may_pass = one_more and self._waiting > 0
            self._changed.notify_all()
            is_stopped = self._changed.wait_for(self._is_stopped, timeout)
            self._may_pass = False
            return is_stopped

    def _is_free(self) -> bool:
        return self._owner is None and (not self._holds or self._may_pass or self.is_mid_step)

    def _is_stopped(self) -> bool:
        return self._owner is None and not self._may_pass and not self.is_mid_step
