"""Checking that a user's rows have the columns that a task reads. lm-eval would take a missing one's name for text."""

import re
from collections.abc import Mapping
from typing import Any

import jinja2

from moecheck.config.rows import Row, require_unique_ids

TEXT_COLUMNS = {"gsm8k": ("question", "answer"), "rouge": ("article", "highlights")}
TEMPLATES = ("doc_to_text", "doc_to_target", "doc_to_choice")
_FIXED_ANSWER = re.compile(r"yes|no|all|true|false|.", re.IGNORECASE)  # any other bare word names a column
_NESTED = re.compile(r"\[.*\]|\{.*\}", re.DOTALL)
_NUMBER_OR_FLAG = re.compile(r"[-+]?\d+(\.\d+)?|true|false", re.IGNORECASE)


def as_documents(task: str, rows: list[Row], config: Mapping[str, Any]) -> list[dict[str, Any]]:
    if task in TEXT_COLUMNS:
        require_unique_ids(rows)
        return [{column: _text(row, column) for column in TEXT_COLUMNS[task]} for row in rows]
    templates = [config[key] for key in TEMPLATES if config.get(key) is not None]
    runs_code = bool(config.get("process_docs")) or any(map(callable, templates))
    texts = [] if config.get("process_docs") else [template for template in templates if isinstance(template, str)]
    # A template may test for a column, so it needs only those that some row has.
    needed = {text for text in texts if text.isidentifier() and not _FIXED_ANSWER.fullmatch(text)}
    used = needed | {name for text in texts for name in _names_in(text) if any(row.column(name) for row in rows)}
    if not rows[0].is_typed:
        _require_text(task, rows, set(rows[0].fields) if runs_code else used, config)
    return [_document(row, needed, used) for row in rows]


def _text(row: Row, column: str) -> str:
    if not (text := row.text(column)).strip():
        raise row.error(f"has no text under '{column}'. Fill it in, or remove the row.")
    return text


def _names_in(template: str) -> set[str]:
    tree = jinja2.Environment().parse(template)
    return {name.name for name in tree.find_all(jinja2.nodes.Name)}


def _document(row: Row, needed: set[str], used: set[str]) -> dict[str, Any]:
    """A template may meet a null, as the hub's data has some."""
    nullable = {name for name in used - needed if row.column(name)}
    return row.fields | {name: row.get(name) if name in nullable else row.require(name) for name in sorted(used)}


def _require_text(task: str, rows: list[Row], columns: set[str], config: Mapping[str, Any]) -> None:
    """A reply is compared with "3" as with 3, but the index of a choice is not."""
    is_generative = config.get("output_type", "generate_until") == "generate_until"
    for column in sorted(columns):
        cells = [row.text(column).strip() for row in rows]
        for pattern in [_NESTED] if is_generative else [_NESTED, _NUMBER_OR_FLAG]:
            if all(map(pattern.fullmatch, cells)):
                raise rows[0].error(
                    f"has {cells[0][:40]} under '{column}', and CSV cannot say whether that is text. "
                    f"Give {task} its data as JSON Lines or Parquet."
                )
