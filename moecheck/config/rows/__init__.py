"""Prompts and data as rows, from JSON Lines, JSON, CSV or Parquet."""

from collections.abc import Iterator
from pathlib import Path

from moecheck.config.rows.from_csv import read_csv
from moecheck.config.rows.from_json import read_json
from moecheck.config.rows.from_parquet import read_parquet
from moecheck.config.rows.row import Row
from moecheck.errors import UsageError

__all__ = ["READERS", "Row", "read_rows", "require_unique_ids"]

READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}


def read_rows(path: Path) -> Iterator[Row]:
    """At least one. A file with none of the known endings is taken for JSON Lines."""
    rows = READERS.get(path.suffix.lower(), read_json)(path)
    first = next(rows, None)
    if first is None:
        raise UsageError(f"{path} is empty: it has no rows. Check the step that wrote it.")
    yield first
    yield from rows


def require_unique_ids(rows: list[Row]) -> None:
    seen: dict[str, Row] = {}
    for row in rows:
        if (id := row.get("id")) not in (None, "") and (first := seen.setdefault(str(id), row)) is not row:
            raise row.error(f"repeats the id '{id}' of {first.position}. Give each row its own, or remove the copy.")
