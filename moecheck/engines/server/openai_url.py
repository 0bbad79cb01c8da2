"""Where an OpenAI-compatible server has its endpoints, from the URL as people write it."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from moecheck.errors import UsageError

CHAT, COMPLETIONS = "/chat/completions", "/completions"
DEFAULT_BASE_URL = "https://api.openai.com/v1"


@dataclass(frozen=True)
class Address:
    origin: str
    prefix: str  # of each endpoint's path
    endpoints: tuple[str, ...]  # that may be used


def address_of(url: str) -> Address:
    """A URL that ends in an endpoint means that one alone. Any other gets /v1, unless it has a version."""
    parts = urlsplit(url)
    if parts.query or parts.fragment:
        raise UsageError("The server's URL cannot have a ? or # part. An API key goes in MOECHECK_API_KEY.")
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    for endpoint in (CHAT, COMPLETIONS):
        if path.endswith(endpoint):
            return Address(origin, path.removesuffix(endpoint), (endpoint,))
    return Address(origin, path if re.search(r"/v\d", path) else f"{path}/v1", (COMPLETIONS, CHAT))


def is_meant_for_openai_key(url: str) -> bool:
    """Whether OpenAI's own client would send OPENAI_API_KEY there. No other server may see it."""
    return urlsplit(url)[:2] == urlsplit(os.environ.get("OPENAI_BASE_URL") or DEFAULT_BASE_URL)[:2]
