"""Where baselines and runs lie when the command line does not say."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from moecheck.config.files import PACKAGE
from moecheck.errors import UsageError
from moecheck.store.folder import is_snapshot


def baseline_folder(recipe: str, ran: Mapping[str, Any]) -> Path:
    """Backend, engine and device are left out: they are what may vary against a baseline."""
    return Path("baselines", ran["model"].replace("/", "--"), recipe, f"{ran['dtype']}-{ran['quant']}")


def find_baseline(recipe: str, ran: Mapping[str, Any]) -> Path:
    local = baseline_folder(recipe, ran)
    for folder in (local, PACKAGE / local):
        if is_snapshot(folder):
            return folder
    raise UsageError(
        f"No baseline for {ran['model']} in {ran['dtype']} with quantization {ran['quant']} and recipe '{recipe}': "
        f"looked in {local} and in the package. Make one with `moecheck record` on a backend that you trust, "
        "name one with --baseline, or pass --no-baseline."
    )


def new_run_folder() -> Path:
    return Path("runs", f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")


def shown(folder: Path) -> str:
    return f"{folder.relative_to(PACKAGE)} (in the package)" if folder.is_relative_to(PACKAGE) else str(folder)
