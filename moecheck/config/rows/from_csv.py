"""CSV with a header, divided by commas, semicolons or tabs."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from moecheck.config.files import LONGEST_LINE, read_lines
from moecheck.config.rows.row import Row, plain_name
from moecheck.errors import UsageError

DELIMITERS = ",;\t"
QUOTING = 'Put "quotes" around a cell that holds the separator or a line break, and double a quote inside it.'
_EXCEL_HINT = re.compile(r"sep=.\n")
_QUOTED = re.compile(r'"[^"]*"')


def read_csv(path: Path) -> Iterator[Row]:
    table = _table(list(read_lines(path)), path)
    line, header = next(table, (0, []))
    names = [name.strip() for name in header]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UsageError(f"{path}, line {line}, has the column '{name}' twice. Remove or rename one.")
    width = max((number for number, name in enumerate(names, start=1) if name), default=0)
    for line, cells in table:
        fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        row = Row(fields, path, f"line {line}", is_typed=False)
        if len(cells) < width or any(map(str.strip, cells[width:])):
            counts = f"has {len(cells)} cells, and the header ({', '.join(names[:width])[:80]}) has {width}"
            raise row.error(f"{counts}. Remove any title above the header. {QUOTING}")
        if len(cells) == len(names) > 1 and _plain(cells) == _plain(names):
            raise row.error("is the header again. Remove it.")
        yield row


def _table(lines: list[str], path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with the line where each starts."""
    skipped = next((number for number, line in enumerate(lines) if _is_header(line)), None)
    if skipped is None:
        return
    header = _QUOTED.sub("", lines[skipped])
    delimiter = max(DELIMITERS, key=header.count) if set(header) & set(DELIMITERS) else _usual_delimiter(path)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) or lines[line - 1].startswith('"') and len(cells) == 1:
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}, is not valid CSV: {error}. {QUOTING}") from error


def _is_header(line: str) -> bool:
    return bool(line.strip(f'{DELIMITERS}" \n')) and not _EXCEL_HINT.fullmatch(line)


def _usual_delimiter(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def _plain(cells: list[str]) -> list[str]:
    return [plain_name(cell.lstrip("\ufeff")[:100]) for cell in cells]
