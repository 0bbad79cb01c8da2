"""The optional protocol of engines that can tell whether an injected fault came into play."""

from typing import Protocol, runtime_checkable

from moecheck.engines.protocol import Engine


@runtime_checkable
class WatchesFaults(Protocol):
    def fault_is_dormant(self) -> bool:
        """A fault is injected, and has not triggered. This is no part of `ran`, which the detectors read."""


def fault_is_dormant(engine: Engine) -> bool:
    return isinstance(engine, WatchesFaults) and engine.fault_is_dormant()
