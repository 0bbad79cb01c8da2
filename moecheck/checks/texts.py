"""The files that `moecheck garble` reads."""

from dataclasses import dataclass
from pathlib import Path

from moecheck.checks.tasks.samples import is_sample, prompt_and_reply
from moecheck.config.files import read_text
from moecheck.config.rows import READERS, Row, read_rows, require_unique_ids
from moecheck.config.rows.from_json import parse_json
from moecheck.errors import UsageError


@dataclass(frozen=True)
class Text:
    id: str
    text: str
    prompt: str = ""


def read_texts(path: Path) -> list[Text]:
    if path.suffix.lower() in READERS:
        return _as_texts(list(read_rows(path)))
    content = read_text(path)  # once, since it may be a pipe
    if not content:
        raise UsageError(f"{path} is empty, so there is no text to judge. Check the step that wrote it.")
    if _starts_with_row(content, path):
        return _as_texts(list(parse_json(content, path)))
    return [Text(path.name, content)]


def _starts_with_row(content: str, path: Path) -> bool:
    try:
        first = next(parse_json(content, path), None)
    except UsageError:
        return False
    return first is not None and (first.column("text") is not None or is_sample(first.fields))


def _as_texts(rows: list[Row]) -> list[Text]:
    if is_sample(rows[0].fields):
        return list(dict.fromkeys(map(_reply, rows)))  # lm-eval writes each reply once for every filter
    require_unique_ids(rows)
    return [_text(row, number) for number, row in enumerate(rows, start=1)]


def _reply(row: Row) -> Text:
    prompt, reply = prompt_and_reply(row.fields) if is_sample(row.fields) else ("", None)
    if reply is None:
        raise row.error("holds no reply. Give the samples of a generative task, not of log-likelihoods.")
    return Text(str(row.fields["doc_id"]), reply, prompt)


def _text(row: Row, number: int) -> Text:
    id = row.get("id")
    return Text(
        str(number if id in (None, "") else id), row.text("text"), row.text("prompt") if row.get("prompt") else ""
    )
