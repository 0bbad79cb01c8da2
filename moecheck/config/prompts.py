"""Golden prompts, and texts for replay, from files of their own."""

from pathlib import Path

from pydantic import ValidationError

from moecheck.config.files import read_text
from moecheck.config.problems import refusal
from moecheck.config.recipe import GoldenPrompt
from moecheck.config.rows import READERS, Row, read_rows, require_unique_ids
from moecheck.errors import UsageError


def read_prompts(path: Path) -> list[GoldenPrompt]:
    rows = list(read_rows(path))
    require_unique_ids(rows)
    return [_prompt(row) for row in rows]


def read_passages(path: Path) -> list[str]:
    """The `text` of each row, or a plain file as one."""
    texts = [row.text("text") for row in read_rows(path)] if path.suffix.lower() in READERS else [read_text(path)]
    if not (texts := [text for text in texts if text.strip()]):
        raise UsageError(f"{path} holds no text. Check the step that wrote it.")
    return texts


def _prompt(row: Row) -> GoldenPrompt:
    """Other columns are refused: one may be a misnamed expectation, which would then never be checked."""
    if row.require("prompt") == "":
        raise row.error("has no text under 'prompt'. Fill it in, or remove the row.")
    names = {row.column(name): name for name in GoldenPrompt.model_fields}
    filled = {names.get(key, key): value for key, value in row.fields.items() if value not in (None, "")}
    try:
        return GoldenPrompt.model_validate(filled)
    except ValidationError as error:
        raise refusal(error, lambda _: f"{row.path}, {row.position}", ("golden", "prompts", 0)) from error
