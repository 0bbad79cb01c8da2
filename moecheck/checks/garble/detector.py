"""Runs every rule over a reply, and discounts what the baseline's reply shows too."""

import regex

from .artifacts import find_artifacts
from .chinese import find_chinese_salad
from .loops import find_loops
from .passage import Passage
from .salad import find_salad
from .scraps import find_scraps
from .scripts import find_foreign_scripts
from .soup import find_soup

RULES = (find_loops, find_foreign_scripts, find_soup, find_scraps, find_salad, find_chinese_salad, find_artifacts)
_VISIBLE = regex.compile(r"[^\s\p{Cf}]")


def detect(text: str, prompt: str = "", baseline: str | None = None) -> list[str]:
    """Return the sorted reasons why `text` is garbled: none if it is healthy.

    What `prompt` holds or asks for is expected, and so is any garbling in `baseline`, a trusted reply to that prompt.
    """
    reasons = _reasons(text, prompt)
    if baseline is not None:
        if any(map(str.isalnum, baseline)) and not any(map(str.isalnum, text)):
            reasons.add("empty")
        if reasons:
            reasons -= _reasons(baseline, prompt)
    return sorted(reasons)


def _reasons(text: str, prompt: str) -> set[str]:
    if not _VISIBLE.search(text):
        return {"empty"}
    reply = Passage(text, prompt)
    return {reason for rule in RULES for reason in rule(reply)}
