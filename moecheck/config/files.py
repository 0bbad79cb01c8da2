"""Users' text files: the one place where bytes become text and lines become records."""

import json
from pathlib import Path
from typing import Any

from moecheck.errors import UsageError

PACKAGE = Path(__file__).parents[1]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_records(path: Path) -> list[dict[str, Any]]:
    return parse_records(read_text(path), path)


def parse_records(text: str, path: Path) -> list[dict[str, Any]]:
    # Not splitlines(): a JSON string may hold U+2028 and its kin unescaped.
    lines = enumerate(text.split("\n"), start=1)
    records = [_parse_record(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not records:
        raise UsageError(f"{path} is empty. It should hold one JSON object a line.")
    return records


def _parse_record(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
        raise UsageError(f"{place} is not JSON ({reason}). The file should hold one JSON object a line.") from error
    if not isinstance(record, dict):
        raise UsageError(f"{place} is not a JSON object. The file should hold one object a line.")
    return record
