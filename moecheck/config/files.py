"""Users' text files: the one place where bytes become text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moecheck.errors import UsageError

PACKAGE = Path(__file__).parents[1]
# Holds recipes/ and baselines/: the package in a wheel, and the top level in a checkout.
SHIPPED = PACKAGE if (PACKAGE / "recipes" / "quick.yaml").exists() else PACKAGE.parent
LFS_POINTER = "version https://git-lfs"
LONGEST_LINE = 16_000_000


def read_text(path: Path, longest_line: int = LONGEST_LINE) -> str:
    return "".join(read_lines(path, longest_line))


def read_records(path: Path) -> list[dict[str, Any]]:
    """JSON Lines that are known to be valid, such as the package's. A user's go through `rows.read_rows`."""
    return [json.loads(line) for line in read_lines(path)]


def read_lines(path: Path, longest_line: int = LONGEST_LINE) -> Iterator[str]:
    """With no BOM, and with every kind of line end as a newline."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(longest_line + 1), ""), start=1):
                _check_line(line, path, number, longest_line)
                yield line
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _check_line(line: str, path: Path, number: int, longest: int) -> None:
    if len(line) - line.endswith("\n") > longest:
        raise UsageError(f"{path}, line {number}, is longer than the limit of {longest:,} characters. Split it.")
    if number == 1 and line.startswith(LFS_POINTER):
        raise UsageError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    try:
        line.encode()  # fails on the bytes that decoding escaped
    except UnicodeEncodeError as error:
        raise UsageError(f"{path}, line {number}, is not UTF-8 text. Save the file as UTF-8.") from error
