"""The files that `moecheck garble` reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moecheck.checks.tasks.samples import is_sample, prompt_and_reply
from moecheck.config.files import parse_records, read_text
from moecheck.errors import UsageError


@dataclass(frozen=True)
class Text:
    id: str
    text: str
    prompt: str = ""


def read_texts(path: Path) -> list[Text]:
    content = read_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not _starts_with_record(content):
        return [Text(path.name, content)]
    records = parse_records(content, path)
    texts = [_as_text(record, number, path) for number, record in enumerate(records, start=1)]
    # lm-eval writes each reply once for every filter.
    return list(dict.fromkeys(texts)) if is_sample(records[0]) else texts


def _starts_with_record(content: str) -> bool:
    try:
        first = json.loads(content.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and ("text" in first or is_sample(first))


def _as_text(record: dict[str, Any], number: int, path: Path) -> Text:
    if is_sample(record):
        prompt, reply = prompt_and_reply(record)
        if reply is None:
            raise UsageError(f"{path} holds log-likelihoods, not replies. Give the samples of a generative task.")
        return Text(str(record["doc_id"]), reply, prompt)
    text, prompt = record.get("text"), record.get("prompt") or ""
    if not isinstance(text, str) or not isinstance(prompt, str):
        raise UsageError(f'{path}, item {number}: "text" is needed, and it and "prompt" must be strings.')
    return Text(str(record.get("id", number)), text, prompt)
