"""The names that a run's checks go by, in its verdict and in its snapshot."""

from collections.abc import Iterable
from pathlib import Path

from moecheck.errors import UsageError
from moecheck.store.encoding import sharing_a_file


def check_names(listed: Iterable[str]) -> dict[str, str]:
    """A task file's path differs from machine to machine, so it goes by as little of it as tells it from the others."""
    paths = {check: Path(check).absolute().parts for check in listed}
    names = {}
    for check, parts in paths.items():
        others = {other: its_parts for other, its_parts in paths.items() if other != check}
        for other, its_parts in others.items():
            if its_parts == parts:
                raise UsageError(f"{check} and {other} are one task, named twice. Keep one.")
        length = 1
        while any(its_parts[-length:] == parts[-length:] for its_parts in others.values()):
            length += 1
        names[check] = "/".join(parts[-length:])
    if clash := sharing_a_file(names.values()):
        raise UsageError(f"A snapshot would store {clash[0]} and {clash[1]} in one file. Rename one of them.")
    return names
