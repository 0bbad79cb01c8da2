"""Runs every rule over a reply, and discounts what the baseline's reply shows too."""

from .artifacts import find_artifacts
from .loops import find_loops
from .passage import Passage
from .salad import find_salad
from .scripts import find_foreign_scripts
from .soup import find_soup

RULES = (find_loops, find_foreign_scripts, find_soup, find_salad, find_artifacts)


def detect(text: str, prompt: str = "", baseline: str | None = None) -> list[str]:
    """Return the sorted reasons why `text` is garbled: none if it is healthy.

    What `prompt` holds or asks for is expected, and so is any garbling in `baseline`, a trusted reply to that prompt.
    """
    reasons = _reasons(text, prompt)
    if baseline is not None:
        if _says_something(baseline) and not _says_something(text):
            reasons.add("empty")
        if reasons:
            reasons -= _reasons(baseline, prompt)
    return sorted(reasons)


def _reasons(text: str, prompt: str) -> set[str]:
    reply = Passage(text, prompt)
    if reply.is_blank:
        return {"empty"}
    return {reason for rule in RULES for reason in rule(reply)}


def _says_something(text: str) -> bool:
    return any(map(str.isalnum, text))
