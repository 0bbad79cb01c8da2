"""One row of a user's file, which knows where it stood."""

import unicodedata
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from moecheck.errors import UsageError


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    path: Path
    position: str  # "line 3", or "item 3" where lines mean nothing
    is_typed: bool = True  # in CSV, a number or a list is text like any other

    def column(self, name: str) -> str | None:
        """The file's own spelling of a column's name."""
        if name in self.fields:
            return name
        alike = [key for key in self.fields if plain_name(key) == plain_name(name)]
        if len(alike) > 1:
            raise self.error(f"has both '{alike[0]}' and '{alike[1]}'. Keep one, and call it '{name}'.")
        return alike[0] if alike else None

    def get(self, name: str) -> Any:
        column = self.column(name)
        return None if column is None else self.fields[column]

    def require(self, name: str) -> Any:
        if self.column(name) is None:
            names = {plain_name(key): key for key in self.fields}
            close = get_close_matches(plain_name(name), names, n=1)
            remedy = f"Rename '{names[close[0]]}'." if close else "Add or rename it."
            present = ", ".join(f"'{key[:40]}'" for key in list(self.fields)[:20])
            raise self.error(f"has no '{name}', only {present or 'an empty object'}. {remedy}")
        if self.get(name) is None:
            raise self.error(f"has no value under '{name}'. Fill it in, or remove the row.")
        return self.get(name)

    def text(self, name: str) -> str:
        value = self.require(name)
        if not isinstance(value, str):
            raise self.error(f"has no text under '{name}', but {str(value)[:40]}. Save it as a string.")
        return value

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.path}, {self.position}, {problem}")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """'Question', ' QUESTION ' and the same in full-width letters are one column."""
    return unicodedata.normalize("NFKC", name).strip().casefold()
