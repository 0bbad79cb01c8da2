"""The versions that a run depends on. A server has its own, whatever is installed where moecheck runs."""

from collections import Counter
from collections.abc import Mapping

from moecheck.config.target import LOCAL_ENGINE
from moecheck.store.ran import ServerEnvironment

# These pose the tasks and score the replies, in moecheck's process, whichever engine runs the model.
SCORING_LIBRARIES = ("moecheck", "lm-eval", "rouge-score")
SERVER_PREFIX = "server "  # of a server's own among a night's versions


def is_server(engine: str | None) -> bool:
    return engine not in (None, LOCAL_ENGINE)


def own_versions(engine: str | None, installed: Mapping[str, str]) -> dict[str, str]:
    """Return those of moecheck's own libraries that take part in a run on this engine."""
    if is_server(engine):
        return {name: version for name, version in installed.items() if name in SCORING_LIBRARIES}
    return dict(installed)


def server_versions(server: ServerEnvironment) -> dict[str, str]:
    versions = server.libraries | server.plugins
    if server.driver:
        versions["driver"] = server.driver
    return versions


def for_history(server: ServerEnvironment) -> dict[str, str]:
    """Return all of a server's environment, as entries that two nights can be compared by."""
    entries = server_versions(server) | {f"variable {name}": "set" for name in server.variables}
    if server.devices:
        entries["device"] = counted_devices(server)
    return {SERVER_PREFIX + name: value for name, value in entries.items()}


def counted_devices(server: ServerEnvironment) -> str:
    """As in `8 x NVIDIA H200`."""
    return ", ".join(f"{count} x {name}" if count > 1 else name for name, count in Counter(server.devices).items())
