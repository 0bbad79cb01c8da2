"""One probe that reaches past position 4,096, where a rope, a page table or a window can first go wrong."""

from moecheck.checks.probes import Probe
from moecheck.checks.protocol import LONG_PROBE
from moecheck.config.files import PACKAGE, read_records
from moecheck.config.recipe import ReplaySettings
from moecheck.engines.protocol import Engine, Served

LENGTH = 4601  # odd, so that no tile divides it
SCORED_TOKENS = 256
SCORES_TOKEN_BY_TOKEN = ("llamacpp",)


def is_due(settings: ReplaySettings, engine: Engine) -> bool:
    """With no baseline to follow. By default only where it is cheap: one request to a server."""
    if settings.probes == "none" or not fits(engine):
        return False
    if settings.probes == "full":
        return True
    return isinstance(engine, Served) and engine.ran().engine not in SCORES_TOKEN_BY_TOKEN


def fits(engine: Engine) -> bool:
    return engine.context_length >= LENGTH


def make(engine: Engine) -> Probe:
    """The end of `text`, of which the last tokens are scored."""
    tokens = engine.tokenizer.encode(text())
    opening = tokens[:1] if tokens[:1] == engine.tokenizer.encode("")[:1] else []
    tokens = opening + tokens[len(opening) :][len(opening) - LENGTH :]
    return Probe(LONG_PROBE, tokens, first=len(tokens) - SCORED_TOKENS)


def text() -> str:
    """Nothing in it comes twice, since any model copies a repeat with certainty. Baselines hold its hash."""
    articles = [record["article"] for record in read_records(PACKAGE / "data/articles.jsonl")]
    probes = [record["text"] for record in read_records(PACKAGE / "data/probes.jsonl") if "text" in record]
    return "\n\n".join([*articles, *probes])
