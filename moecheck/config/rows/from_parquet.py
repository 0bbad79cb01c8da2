"""Parquet, as pandas and the Hugging Face hub write it."""

from collections.abc import Iterator
from pathlib import Path

from moecheck.config.rows.row import Row
from moecheck.errors import UsageError


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        # Opened here, since pyarrow would take a folder or a URL too.
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
        names = [name for name in table.column_names if not name.startswith("__index_level_")]  # pandas' own
        records = table.select(names).to_pylist()
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise UsageError(
            f"Cannot read {path} as Parquet ({error}). Check the path, and that the file is whole: not cut, "
            "and not a Git LFS pointer."
        ) from error
    return (Row(record, path, f"item {number}") for number, record in enumerate(records, start=1))
