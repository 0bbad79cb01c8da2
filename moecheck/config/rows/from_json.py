"""JSON objects: one a line, one after another over many lines, or in a list."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moecheck.config.files import LONGEST_LINE, read_text
from moecheck.config.rows.row import Row
from moecheck.errors import UsageError

LONGEST_DOCUMENT_LINE = 512_000_000  # json.dump puts a whole data set on one line
FORMS = "Give one JSON object a line or a JSON list of objects, or name the file .csv or .parquet if it is one."
_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined keep their BOMs


def read_json(path: Path) -> Iterator[Row]:
    return parse_json(read_text(path, LONGEST_DOCUMENT_LINE if path.suffix.lower() == ".json" else LONGEST_LINE), path)


def parse_json(text: str, path: Path) -> Iterator[Row]:
    for line, value, is_whole_file in _values(text, path):
        if is_whole_file and _wraps_rows(value):
            (value,) = value.values()
        if is_whole_file and isinstance(value, list):
            yield from (_row(item, path, f"item {number}") for number, item in enumerate(value, start=1))
        else:
            yield _row(value, path, f"line {line}")


def _values(text: str, path: Path) -> Iterator[tuple[int, Any, bool]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    first = start = _skip_gap(text, 0)
    line = 1 + text.count("\n", 0, start)
    while start < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # A row that lacks its end is noticed only on the next line, but a list's start says nothing.
            line = getattr(error, "lineno", line) if text[start] == "[" else line
            raise UsageError(f"{path}, line {line}, is not valid JSON: {_cause(error)}. {FORMS}") from error
        end = _skip_gap(text, end)
        yield line, value, start == first and end == len(text)
        line, start = line + text.count("\n", start, end), end


def _skip_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"an object has the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' twice")
    return fields


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _wraps_rows(value: Any) -> bool:
    """As {"prompts": [...]} does. A lone chat looks the same, and is one row."""
    if not isinstance(value, dict) or len(value) != 1:
        return False
    ((key, rows),) = value.items()
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        return False
    return not (key == "messages" and any("role" in row for row in rows))


def _row(value: Any, path: Path, position: str) -> Row:
    if not isinstance(value, dict):
        raise UsageError(f"{path}, {position}, is not a JSON object. {FORMS}")
    return Row(value, path, position)
