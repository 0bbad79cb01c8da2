"""Which versions differ between two nights of a cell."""

from moecheck.store.environment import LIBRARIES
from moecheck.store.history import Result
from moecheck.store.versions import SCORING_LIBRARIES, SERVER_PREFIX, is_server

# The nights that earlier releases stored have moecheck's versions of these in a server's cell too.
ENGINE_LIBRARIES = {"python", *LIBRARIES} - set(SCORING_LIBRARIES)


def changed_versions(before: Result, after: Result) -> list[str]:
    old, new = before.versions, after.versions
    names = old.keys() & new.keys()
    names |= {name for name in old.keys() ^ new.keys() if _is_told(name, before) and _is_told(name, after)}
    return [
        f"{_label(name, after)} {old.get(name, 'none')} → {new.get(name, 'none')}"
        for name in sorted(names)
        if old.get(name) != new.get(name)
    ]


def _is_told(name: str, night: Result) -> bool:
    """Whether the night would have this entry, had there been such a thing."""
    if name.startswith(SERVER_PREFIX):
        return any(each.startswith(SERVER_PREFIX) for each in night.versions)
    if _is_beside_a_server(name, night):
        return False
    return bool(night.figures)  # a cell that measured nothing did not get to tell its model, device or baseline


def _label(name: str, night: Result) -> str:
    return f"moecheck's {name}" if _is_beside_a_server(name, night) else name


def _is_beside_a_server(name: str, night: Result) -> bool:
    return name in ENGINE_LIBRARIES and is_server(night.engine)
