"""The optional protocol of engines that are servers."""

from typing import Protocol, runtime_checkable

from moecheck.engines.protocol import Engine


@runtime_checkable
class Served(Protocol):
    def scoring_obstacle(self) -> str | None:
        """Why it cannot give the logprobs of a text that it did not write."""

    def logs(self) -> dict[str, bytes]:
        """By file name, without secrets. They outlast `close`."""

    def dry_run(self) -> str:
        """What would be started, as shell commands."""


def scoring_obstacle(engine: Engine) -> str | None:
    return engine.scoring_obstacle() if isinstance(engine, Served) else None
