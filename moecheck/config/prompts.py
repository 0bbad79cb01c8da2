"""Golden prompts from a file of their own."""

from pathlib import Path

from pydantic import ValidationError

from moecheck.config.problems import refusal
from moecheck.config.recipe import GoldenPrompt
from moecheck.config.rows import Row, read_rows, require_unique_ids


def read_prompts(path: Path) -> list[GoldenPrompt]:
    rows = list(read_rows(path))
    require_unique_ids(rows)
    return [_prompt(row) for row in rows]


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
