"""Finding `unsafe_code` in a task's definition, with its functions left unimported: some run code on import."""

from collections.abc import Mapping
from typing import Any

from moecheck.errors import UsageError


def is_unsafe(member: str | Mapping[str, Any], index: Mapping[str, Any], seen: frozenset[str] = frozenset()) -> bool:
    """Whether a name in lm-eval's index or a definition is marked so, or anything that it gathers."""
    if isinstance(member, str):
        if member in seen or member not in index:
            return False
        entry = index[member]
        parts = sorted(entry.tags) if entry.kind.name == "TAG" else [entry.cfg or {}]
        return any(is_unsafe(part, index, seen | {member}) for part in parts)
    if is_marked(member):
        return True
    listed = member.get("task")
    parts = listed if isinstance(listed, list) else [listed]
    if isinstance(listed, list) or listed is None:  # a group, which may only refer to one in the index
        parts = [*parts, member.get("group")]
    return any(is_unsafe(part, index, seen) for part in parts if isinstance(part, str | Mapping))


def is_marked(definition: Mapping[str, Any]) -> bool:
    """As lm-eval reads it: anything but false."""
    return definition.get("unsafe_code", False) is not False


def unsafe_code_refusal(task: str) -> UsageError:
    return UsageError(
        f"{task} is marked unsafe_code: grading it runs code that the model wrote, on this machine. "
        "Pass --confirm-run-unsafe-code if it is a sandbox, or leave the task out."
    )
