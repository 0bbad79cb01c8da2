"""Golden's prompts, and what is expected of their replies."""

from typing import Any

from moecheck.config.files import PACKAGE, read_records
from moecheck.config.recipe import GoldenPrompt, GoldenSettings
from moecheck.errors import UsageError

OPENINGS, OPENING_CHARACTERS = 64, 120


def builtin_prompts(settings: GoldenSettings, has_chat: bool) -> list[GoldenPrompt]:
    records = read_records(PACKAGE / "data/golden.jsonl") if settings.builtin_prompts else []
    no_chat = {} if has_chat else {"chat": False}
    return [GoldenPrompt.model_validate(record | no_chat) for record in records]


def openings() -> list[GoldenPrompt]:
    """Pieces of the probes, each cut off after a word. Every probe gives its first before any gives its second."""
    pieces = []
    for record in read_records(PACKAGE / "data/probes.jsonl"):
        text = record.get("text", "")
        for place in range(len(text) // OPENING_CHARACTERS):
            piece = text[place * OPENING_CHARACTERS :][:OPENING_CHARACTERS].rsplit(maxsplit=1)[0]
            pieces.append((place, record["id"], piece.split(maxsplit=1)[-1] if place else piece))
    return [GoldenPrompt(id=f"opening/{id}.{place}", prompt=piece) for place, id, piece in sorted(pieces)[:OPENINGS]]


def by_id(prompts: list[GoldenPrompt]) -> dict[str, GoldenPrompt]:
    found: dict[str, GoldenPrompt] = {}
    for number, prompt in enumerate(prompts, start=1):
        id = prompt.id or f"prompt-{number}"
        if id in found:
            raise UsageError(f"Two golden prompts have the id '{id}' (built-in ones count too). Rename one.")
        found[id] = prompt
    return found


def expectations(prompts: dict[str, GoldenPrompt], builtin: list[GoldenPrompt]) -> dict[str, dict[str, Any]]:
    return {
        id: {"contains": prompt.contains, "regex": prompt.regex, "builtin": prompt in builtin}
        for id, prompt in prompts.items()
        if prompt.contains or prompt.regex
    }
