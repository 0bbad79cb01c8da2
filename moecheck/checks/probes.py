"""The texts that `audit` and `replay` feed to the model, and how any texts are batched for scoring."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from moecheck.config.files import PACKAGE, read_records
from moecheck.config.recipe import Recipe, ReplaySettings
from moecheck.engines.protocol import Engine, ScoreRequest, Tokens
from moecheck.errors import UsageError

Item = TypeVar("Item")

TOKENS_IN_A_BATCH = 1024
MAX_PADDING_ADDED = 64
TOP_K = 20
LONG = 256
MAX_CHARACTERS_A_TOKEN = 20  # on average, so that a huge text is not encoded whole


@dataclass(frozen=True)
class Probe:
    id: str
    tokens: Tokens
    first: int = 1  # the first token that is scored


def probe_batches(recipe: Recipe, engine: Engine, window: int) -> list[list[Probe]]:
    """Short probes share a padded batch. A long one goes alone, so that the kernel sees its odd length.

    A user's text of more than `window` tokens is cut.
    """
    sets = set() if recipe.replay.probes == "none" else {"quick", recipe.replay.probes}
    records = [record for record in read_records(PACKAGE / "data/probes.jsonl") if record["set"] in sets]
    probes = [Probe(record["id"], _encode(record, recipe, engine)) for record in records]
    probes += _own_probes(recipe.replay, engine, window)
    if not probes:
        raise UsageError("No text under `replay` has two tokens or more. Give longer ones.")
    return padded_batches(probes, lambda probe: len(probe.tokens))


def requests(batch: list[Probe]) -> list[ScoreRequest]:
    return [ScoreRequest(probe.tokens, probe.first) for probe in batch]


def widest_window(engine: Engine) -> int:
    """With a start token, it stays under the context length."""
    return engine.context_length - 2


def short_window(engine: Engine) -> int:
    """Of the audit's real rows, and of baselines that state no window. With a start token it fills one batch."""
    return min(TOKENS_IN_A_BATCH - 1, widest_window(engine))


def _own_probes(settings: ReplaySettings, engine: Engine, window: int) -> Iterator[Probe]:
    """The user's texts from the first on, until `max_text_tokens` are used up."""
    left = settings.max_text_tokens
    for number, text in enumerate(settings.texts, start=1):
        tokens = engine.tokenizer.encode(text[: left * MAX_CHARACTERS_A_TOKEN])
        # Each window begins as a text does, with the tokenizer's start token if it has one.
        opening = tokens[:1] if tokens[:1] == engine.tokenizer.encode("")[:1] else []
        tokens = tokens[len(opening) :][:left]
        for part, start in enumerate(range(0, len(tokens), window), start=1):
            if len(piece := [*opening, *tokens[start : start + window]]) > 1:
                yield Probe(f"text-{number}.{part}", piece)
        if (left := left - len(tokens)) <= 0:
            return


def _encode(record: dict[str, Any], recipe: Recipe, engine: Engine) -> Tokens:
    tokenizer = engine.tokenizer
    if "text" in record:
        tokens = tokenizer.encode(record["text"])
    elif tokenizer.has_chat_template:
        chat = tokenizer.render_chat(record["messages"], recipe.chat_template_args)
        tokens = tokenizer.encode(chat, add_special_tokens=False)
    else:
        tokens = tokenizer.encode("\n".join(f"{turn['role']}: {turn['content']}" for turn in record["messages"]))
    tokens = tokens[: engine.context_length]
    return tokens[:-1] if len(tokens) > LONG and len(tokens) % 2 == 0 else tokens


def padded_batches(items: Iterable[Item], length: Callable[[Item], int]) -> list[list[Item]]:
    """Neighbours share a batch while their lengths are alike. The order is kept.

    Padding costs as much as a real token, and each batch costs a read of the weights.
    """
    batches: list[list[Item]] = []
    width = 0
    for item in items:
        rows, wider = len(batches[-1]) if batches else 0, max(width, length(item))
        added_padding = wider * (rows + 1) - width * rows - length(item)
        if rows and wider * (rows + 1) <= TOKENS_IN_A_BATCH and added_padding <= MAX_PADDING_ADDED:
            batches[-1].append(item)
            width = wider
        else:
            batches.append([item])
            width = length(item)
    return batches
